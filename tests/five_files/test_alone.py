"""The five files and support/ are the program: in an empty folder, they run by themselves."""

import json
import re
import shutil

import pyarrow.parquet
import pytest
import tiny

import rteafor

FIVE = ["rteafor.py", "model.py", "data.py", "beam.py", "convert_weights.py"]
# Python runs this first. The editable install would supply a missing file, so it lists them all.
WATCH = """
import atexit, json, pathlib, sys
def report():
    ours = [x for name, x in sys.modules.items() if name.split(".")[0] in ("rteafor", "__main__")]
    pathlib.Path("imported.json").write_text(json.dumps([getattr(x, "__file__", "") for x in ours]))
atexit.register(report)
"""


@pytest.fixture
def alone(script, tmp_path, hf_folders):
    """Runs a script there. Folders with the Hub's names stand in for the Hub."""
    for name in FIVE:
        shutil.copy(tiny.ROOT / name, tmp_path)
    shutil.copytree(tiny.ROOT / "support", tmp_path / "support")
    shutil.copytree(hf_folders["bart"], tmp_path / "facebook/bart-large")
    (tmp_path / "EdinburghNLP/xsum/data").mkdir(parents=True)
    for split, rows in ("train", range(6)), ("validation", [6]), ("test", [7, 8]):
        table = pyarrow.Table.from_pylist([tiny.record(row) for row in rows])
        pyarrow.parquet.write_table(table, tmp_path / f"EdinburghNLP/xsum/data/{split}.parquet")
    (tmp_path / "watch").mkdir()
    (tmp_path / "watch/sitecustomize.py").write_text(WATCH)

    def run(*words):
        offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")}
        process = script(*words, PYTHONPATH="watch", **offline)
        out, err = process.communicate()
        assert process.returncode == 0, err
        files = json.loads((tmp_path / "imported.json").read_bytes())
        assert len(files) > 5 and all((tmp_path / x).is_relative_to(tmp_path) for x in files)
        return out

    return run


def test_the_papers_commands_need_nothing_else(alone, tmp_path):
    trained = alone("rteafor.py", "--dataset", "xsum", "--steps", 3, "--out", "run")
    assert "this run (2 rows)" in trained
    alone("convert_weights.py", "run", "exported", "--to-hf")
    evaluated = alone("rteafor.py", "evaluate", "--dataset", "xsum", "--model", "exported")
    assert evaluated.partition("Saved in")[0] == trained.partition("Saved in")[0]


def test_a_copy_under_another_name_runs_its_own_edit(alone, tmp_path):
    source = (tmp_path / "rteafor.py").read_text(encoding="utf-8")
    edited = re.sub(r"(?m)^ALPHA\b.*", "ALPHA = 0.77", source)
    (tmp_path / "train.py").write_text(edited, encoding="utf-8")
    alone("train.py", "--dataset", "xsum", "--steps", 1, "--max-len", 5, "--out", "run")
    [line] = tiny.read_jsonl(tmp_path / "run/log.jsonl")
    assert line["loss"] == pytest.approx(line["nll"] + 0.77 * line["kl"])
    assert "rteafor.py" not in (tmp_path / "imported.json").read_text()


def test_what_needs_extras_says_so(command, monkeypatch):
    def missing(options):
        raise ModuleNotFoundError(name="rteafor.extras")

    monkeypatch.setattr(rteafor, "read_data", missing)
    assert "Copy it beside support/" in command("--dataset", "demo", fails=True).message
