"""A setting is declared once, and its flag's type, limits and help follow from that."""

import json

import pytest

FIELDS = """\
    freeze: bool = True
    floor: float | None = None
    layers: int = setting(2, "how many to train", low=1, high=6)
    seed: int ="""
PARSE = """
import json, sys, rteafor
from app import cli
for words in json.loads(sys.argv[1]):
    try:
        typed = cli.parse("train", ["--dataset", "demo", *words.split()])
        print(json.dumps({name: typed[name] for name in typed if name != "dataset"}))
    except SystemExit:
        pass
"""


def test_a_field_that_a_user_adds_is_a_flag_of_its_type(checkout):
    checkout.edit("rteafor.py", "    seed: int =", FIELDS)
    understood = {
        "--freeze false": {"freeze": False},
        "--freeze=False": {"freeze": False},
        "--no-freeze": {"freeze": False},
        "--freeze true --floor 0.25": {"freeze": True, "floor": 0.25},
        "--freeze --layers 6": {"freeze": True, "layers": 6},
    }
    done = checkout.run("-c", PARSE, json.dumps(list(understood)))
    assert list(map(json.loads, done.out.splitlines())) == list(understood.values())

    refused = checkout.run("-c", PARSE, json.dumps(["--freeze maybe", "--floor x", "--layers 7"]))
    assert not refused.out and len(refused.err.splitlines()) == 3 and "from 1 to 6" in refused.err
    shown = " ".join(checkout.run("rteafor.py", "--help").out.split())
    assert "--layers LAYERS how many to train (default: 2)" in shown


@pytest.mark.parametrize("words", ["--keep-last", "--keep-last=yes", "--keep-last 1"])
def test_a_switch_however_it_is_typed(command, train_flags, tmp_path, words):
    command(*train_flags, *words.split(), "--out", "run")
    assert (tmp_path / "run/last/model.safetensors").exists()
