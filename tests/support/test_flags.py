"""A setting is declared once, and its flag's type, limits and help follow from that."""

import json
import re
import shutil
from pathlib import Path

import pytest
import tiny

import rteafor
from experiments.cli import main as experiments
from rteafor.support.messages import flag
from rteafor.support.summarizer import SEARCH

FIELDS = """
freeze: bool = True
floor: float | None = None
layers: int = setting(2, "how many to train", low=1, high=6)
"""
PARSE = """
import json, sys, rteafor
from rteafor.support.flags import read_flags
for words in json.loads(sys.argv[1]):
    try:
        words = ["--dataset", "demo", *words.split()]
        _, typed = read_flags(words, rteafor.Recipe, rteafor.METHODS)
        print(json.dumps({name: typed[name] for name in typed if name != "dataset"}))
    except SystemExit:
        pass
"""


def test_a_field_that_a_user_adds_is_a_flag_of_its_type(checkout):
    checkout.add("rteafor.py", FIELDS, to_class="Recipe")
    understood = {
        "--no-freeze": {"freeze": False},
        "--freeze --floor 0.25 --layers 6": {"freeze": True, "floor": 0.25, "layers": 6},
    }
    lines = [*understood, "--freeze false", "--floor x", "--help"]
    done = checkout.run("-c", PARSE, json.dumps(lines))
    assert list(map(json.loads, done.out.splitlines()[:2])) == list(understood.values())
    assert len(done.err.splitlines()) == 2
    assert "--layers LAYERS how many to train (default: 2)" in " ".join(done.out.split())
    assert (
        "from 1 to 6" in checkout.run("rteafor.py", "--dataset=demo", "--layers=7", fails=True).err
    )


WITH_GAIN = """
def paired_forward(
    model, batch, *, mask_id, keep, alpha, beta, gain, predict=predict_views, plain=paired_forward
):
    settings = {"alpha": gain * alpha, "beta": beta, "label_smoothing": 0, "predict": predict}
    return plain(model, batch, mask_id=mask_id, keep=keep, **settings)
METHODS["rteafor"] = paired_forward
"""


def test_the_ablations_pass_on_a_setting_that_a_user_adds(checkout, train_flags):
    checkout.add("rteafor.py", "gain: float = 1", to_class="Recipe")
    checkout.add("rteafor.py", WITH_GAIN)
    ablation = "--augment=random", "--rate=0.5", "--encoder-passes=2"
    done = checkout.run("rteafor.py", *train_flags, *ablation, "--gain=50")
    line = tiny.read_jsonl(checkout.folder / tiny.folder_of(done) / "log.jsonl")[0]
    assert line["loss"] == pytest.approx(line["nll"] + 50 * 0.04 * line["kl"])


CHANGES = {
    "train_limit": 7,
    "steps": 3,
    "batch_size": 3,
    "lr": 0.01,
    "warmup": 1,
    "weight_decay": 5,
    "dropout": 0.3,
    "seed": 1,
    "max_source_len": 9,
    "max_target_len": 5,
    "save_every": 1,
    "method": "pairwise",
    "alpha": 1,
    "beta": 0.9,
    "label_smoothing": 0,
    "beam_size": 1,
    "min_len": 11,
    "max_len": 4,
    "length_penalty": 10,
    "no_repeat_ngram": 1,
    "precision": "bf16",
    "max_tokens": 60,
}


def test_no_flag_is_ignored(command, train_flags):
    """Many tests show that a flag does no harm, and would pass just as well if it did nothing."""

    def outcome(*more):
        run = tiny.folder_of(command(*train_flags, "--steps=2", *more))
        found = [(run / name).read_bytes() for name in ("log.jsonl", "predictions.jsonl")]
        shutil.rmtree(run)
        return found

    tested_elsewhere = {"epochs", "hours", "early_stopping"}
    assert {*vars(rteafor.Recipe()), *SEARCH} - tested_elsewhere <= CHANGES.keys()
    usual = outcome()
    assert usual == outcome()
    assert [name for name, value in CHANGES.items() if outcome(flag(name), value) == usual] == []


OWN = """
from rteafor import teacher_forcing
def spans(model, batch, *, span=3, share: float = 1, hard=False, floor: float | None = None):
    seen = {"span": span, "share": share, "hard": hard, "floor": floor or 0}
    return {"loss": teacher_forcing(model, batch, label_smoothing=0).loss, **seen}
"""


def test_an_argument_of_ones_own_method_is_a_flag_and_names_the_run(command, train_flags):
    Path("own_spans.py").write_text(OWN)
    flags = *train_flags, "--steps=1", "--method", "own_spans.py:spans"
    typed = "--span=5 --share=0.5 --hard --floor=0.25"
    for words, expected in {"": [3, 1, 0, 0], typed: [5, 0.5, 1, 0.25]}.items():
        done = command(*flags, *words.split())
        [line] = tiny.read_jsonl(tiny.folder_of(done) / "log.jsonl")
        assert [line[x] for x in ("span", "share", "hard", "floor")] == pytest.approx(expected)
    assert "--span=5" in done.err
    assert "--span is not understood" in command(*train_flags, "--span", 5, fails=True).message

    listed = command(
        "compare",
        *flags,
        "teacher-forcing",
        "--span",
        2,
        4,
        "--seeds=1",
        "--list",
        main=experiments,
    ).out
    assert [re.findall(r"--span (\d)", line) for line in listed.splitlines()] == [["2"], ["4"], []]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("EdinburghNLP/xsum", "xsum"),
        ("abisee/cnn_dailymail", "cnndm"),
        ("abisee/cnn_dailymail:3.0.0", "cnndm"),
        ("abisee/cnn_dailymail:1.0.0", "abisee/cnn_dailymail:1.0.0"),
        ("EdinburghNLP/xsum/", "./EdinburghNLP/xsum"),
    ],
)
def test_the_hubs_names_of_the_papers_data_bring_their_presets(typed, meant):
    _, flags = rteafor.flags.read_flags(["--dataset", typed], rteafor.Recipe, rteafor.METHODS)
    options, preset = rteafor.flags.choose_options(flags, rteafor.PRESETS)
    assert options.dataset == meant and preset == rteafor.PRESETS.get(meant, {})
