"""What earlier releases stored still opens, and still means the same.

stored/v1 is never regenerated. It holds a run folder of format version 1, stopped after update 2
of 4, with the converted model it started from and its model-written pairs. expected.json holds
what Transformers gave for that model and for a PEGASUS, with the version that gave it. So these
tests also hold if a later Transformers changes its mind.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
import tiny
import torch

import data
from app.runs import models
from beam import Search, beam_search
from model import Transformer

STORED = Path(__file__).parent / "stored/v1"
EXPECTED = json.loads((STORED / "expected.json").read_bytes())


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_fixed_logits_and_search(family):
    model, expected = Transformer.load(STORED / family), EXPECTED[family]
    source, prefix = torch.tensor([expected["source"]]), torch.tensor([[expected["prefix"]]])
    logits = model(source, source >= 0, prefix)[0, 0, :, :6]
    assert tiny.error(logits, torch.tensor(expected["logits"])) < 1e-5
    search = Search(beam_size=3, min_len=8, max_len=12)
    assert beam_search(model, source, source >= 0, search) == [expected["summary"]]


def test_fixed_token_ids():
    tokenizer = models.load(str(STORED / "bart")).tokenizer
    assert data.encode(tokenizer, EXPECTED["text"], 64).ids == EXPECTED["bart"]["source"]


def test_a_stored_run_is_found_and_continued(command, tmp_path, monkeypatch):
    """Under the labels of its day, which had <s> among them, it ends as it would have then."""
    collate = data.Batcher.collate

    def with_bos(self, examples, weight_per_token):
        batch = collate(self, examples, weight_per_token)
        batch.labels[:, 0] = batch.prefix[:, 1]
        return batch

    monkeypatch.setattr(data.Batcher, "collate", with_bos)
    count = lambda _, examples: sum(len(example.target.ids) for example in examples)  # noqa: E731
    monkeypatch.setattr(data.Batcher, "count_labels", count)
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    [run] = (tmp_path / "runs").iterdir()
    before = tiny.read_jsonl(run / "log.jsonl")
    assert "Continuing from update 2" in command(*EXPECTED["flags"].split()).err
    log = tiny.read_jsonl(run / "log.jsonl")
    assert log[:2] == before
    assert log[-1]["validation_loss"] == pytest.approx(EXPECTED["validation_loss"], rel=1e-4)


def test_a_stored_run_gets_a_notice_and_its_best_model_is_measured_again(command, tmp_path):
    """Its loss counted <s>, so it could not be set beside the losses that follow."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    [run] = (tmp_path / "runs").iterdir()
    tiny.edit_json(run / "model/validation.json", validation_loss=0.001)
    first = command(*EXPECTED["flags"].split())
    assert "begun by other code" in first.err and "partly made by other code" in first.out
    remeasured = float(re.search(r"validation loss is now ([\d.]+\d)", first.err)[1])
    last = tiny.read_jsonl(run / "log.jsonl")[-1]["validation_loss"]
    best = json.loads((run / "model/validation.json").read_bytes())
    assert best["validation_loss"] == pytest.approx(min(remeasured, last), abs=1e-4)
    assert remeasured > 1

    record = json.loads((run / "run.json").read_bytes())
    del record["code"]  # as a finished run of that release has it
    (run / "run.json").write_text(json.dumps(record))
    before, again = tiny.contents(run), command(*EXPECTED["flags"].split())
    assert "ROUGE-1" in again.out and "were made by other code" in again.out
    assert tiny.contents(run) == before


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("", "demo-rteafor-d802729f"),
        ("--first-beta 0.2 --beta 0.6", "demo-rteafor-ee9f5a27"),
        ("--method teacher-forcing --alpha 1 --encoder-passes 2", "demo-teacher-forcing-feb524f0"),
    ],
)
def test_default_folders_keep_their_names(command, flags, name):
    words = f"--dataset demo --steps 12 --limit 8 --precision fp32 {flags}".split()
    assert command(*words).out.endswith(f"{name}\n")
