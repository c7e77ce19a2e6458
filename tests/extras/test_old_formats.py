"""What earlier releases stored still opens, and still means the same.

Nothing in tests/stored/ is ever regenerated: a new format adds a folder and a migration. Its pairs
are model-written.

v1        a run stopped after update 2 of 4, as the first release wrote it, and its starting model.
          expected.json holds what Transformers gave for that model and for a PEGASUS, so these
          tests also hold if a later Transformers changes its mind.
v1-last   a paused and a finished run of the last release with format 1, on a file with copies.
v1-tiny   a paused run of that release with --model tiny, whose width was set to 8 to keep it small.
          Today's rule would cut its 459 rows otherwise, and so learn another vocabulary.
v1-compare  the numbers of the first release's `compare`.
v2        a paused and a finished run in format 2, on the file with copies.
v2-leaky  a paused run whose test split retells three training rows, the log of the same run when
          it was not paused, and the folder of an `evaluate`.
v3        a paused and a finished run in format 3, whose models are of format 2.
v3-tsv    a paused run in format 3 on a TSV with quoted fields and stray quotes, and the log of the
          same run when it was not paused.
v4        a paused and a finished run in format 4, with models of format 3.
"""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch

import rteafor
from experiments.cli import main as experiments
from rteafor import data
from rteafor.beam import Search
from rteafor.convert_weights import load_config, read_tensors
from rteafor.data import SPLITS, Row
from rteafor.extras.tiny import TINY
from rteafor.model import Transformer
from rteafor.support.leakage import unlearned
from rteafor.support.run import RUN_FORMAT

STORED = tiny.ROOT / "tests/stored/v1"
EXPECTED = json.loads((STORED / "expected.json").read_bytes())


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_fixed_logits_and_search(family):
    model, expected = Transformer(load_config(STORED / family)).eval(), EXPECTED[family]
    model.load_state_dict(read_tensors(STORED / family))
    source, prefix = torch.tensor([expected["source"]]), torch.tensor([[expected["prefix"]]])
    logits = model(source, source >= 0, prefix)[0, 0, :, :6]
    assert tiny.error(logits, torch.tensor(expected["logits"])) < 1e-5
    search = Search(beam_size=3, min_len=8, max_len=12)
    assert tiny.best_ids(model, source, source >= 0, search) == [expected["summary"]]


def test_fixed_token_ids():
    tokenizer = rteafor.load(STORED / "bart").tokenizer
    assert data.encode(tokenizer, EXPECTED["text"], 64) == EXPECTED["bart"]["source"]


def test_a_stored_run_is_found_and_continued(command, tmp_path, monkeypatch):
    """Under the labels and the dropout of its day, it ends as it would have then."""
    collate = data.Batcher.collate

    def with_bos(self, examples, weight_per_token=1):
        batch = collate(self, examples, weight_per_token)
        batch.labels[:, 0] = batch.prefix[:, 1]
        return batch

    monkeypatch.setattr(data.Batcher, "collate", with_bos)
    count = lambda _, examples: sum(len(example.target) for example in examples)  # noqa: E731
    monkeypatch.setattr(data.Batcher, "count_labels", count)
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    [run] = (tmp_path / "runs").iterdir()
    before = tiny.read_jsonl(run / "log.jsonl")
    monkeypatch.setattr("rteafor.model.dropout", lambda x, p: x)
    assert "--resume" in command(*EXPECTED["flags"].split(), fails=True).message
    assert "Continuing from update 2" in command(*EXPECTED["flags"].split(), "--resume").err
    log = tiny.read_jsonl(run / "log.jsonl")
    assert log[:2] == before
    assert log[-1]["validation_loss"] == pytest.approx(EXPECTED["validation_loss"], rel=1e-4)


def test_a_model_of_the_first_release_is_not_scored_on_what_it_learned(command, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    [run] = (tmp_path / "runs").iterdir()
    result = command("evaluate", "--model", run, "--dataset", "pairs.jsonl")
    assert "learned 6 of 8 rows" in result.err and "(2 rows)" in result.out


@pytest.fixture(params=["v1-last", "v2", "v3", "v4"])
def flags(request, command, tmp_path):
    shutil.copytree(STORED / "bart", tmp_path / "bart")
    shutil.copytree(STORED.with_name(request.param), tmp_path, dirs_exist_ok=True)
    words = EXPECTED["flags"].replace("pairs", "copies").partition(" --dropout")[0]
    return [*words.split(), "--resume"]


def test_a_paused_run_goes_on(command, stopped, flags):
    """Format 1 left copies of its training rows among its test rows. Those are not scored."""
    learned = rteafor.load("paused").learned
    is_format_1 = json.loads(Path("paused/run.json").read_bytes())["format_version"] == 1
    assert "Continuing from update 2" in stopped(1, *flags, "--out", "paused").err
    done = command(*flags[:-1], "--out", "paused")
    assert [line["step"] for line in tiny.read_jsonl(Path("paused/log.jsonl"))] == [1, 2, 3, 4]
    assert ("which are not scored" in done.err) == is_format_1 and "ROUGE-1" in done.out
    now = rteafor.load("paused").learned
    rows = [Row("", row["document"], ()) for row in tiny.read_jsonl(Path("copies.jsonl"))]
    assert set(unlearned(rows, now)) <= set(unlearned(rows, learned)) < set(rows)
    record = json.loads(Path("paused/run.json").read_bytes())
    assert record["format_version"] == RUN_FORMAT and record["rows"].keys() == set(SPLITS)


def test_a_finished_run_opens_and_its_results_are_kept(command, flags):
    before = tiny.contents(Path("finished"))
    scores = json.loads(command("score", "finished", "--json").out)
    assert scores == json.loads(before["metrics.json"])
    assert len(rteafor.load("finished").summarize(["The mill"])) == 1
    assert rteafor.load("finished").search.early_stopping
    assert "training:" not in command(*flags, "--out", "finished").err
    del before["run.json"]
    assert before.items() <= tiny.contents(Path("finished")).items()


def test_old_hashes_keep_their_meaning(command, flags):
    rows = tiny.read_jsonl(Path("copies.jsonl"))
    new = {"id": "new", "document": "The mill in York has shut.", "summary": "Mill shuts"}
    tiny.write_jsonl(Path("all.jsonl"), [*rows, new])
    result = command("evaluate", "--model", "finished", "--dataset", "all.jsonl")
    assert int(re.search(r"has learned (\d+) of 41 rows", result.err)[1]) >= 31


@pytest.fixture
def narrow_run(command, tmp_path, monkeypatch):
    shutil.copytree(STORED.with_name("v1-tiny"), tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr("rteafor.extras.small_runs.TINY", replace(TINY, width=8, ff_width=16))
    words = "--dataset copies.jsonl --model tiny --epochs 2 --max-len 8 --device cpu"
    return [*words.split(), "--precision=fp32", "--resume", "--out=paused"]


def test_a_paused_run_from_scratch_goes_on_with_its_own_vocabulary(command, narrow_run):
    vocabulary = Path("paused/model/spiece.model").read_bytes()
    done = command(*narrow_run)
    assert "Continuing from update 14" in done.err and "ROUGE-1" in done.out
    assert len(tiny.read_jsonl(Path("paused/log.jsonl"))) == 24
    assert Path("paused/model/spiece.model").read_bytes() == vocabulary


@pytest.mark.parametrize("damaged", ["checkpoint.pt", "log.jsonl", "model/model.safetensors"])
def test_a_migration_that_fails_writes_nothing(command, narrow_run, damaged):
    Path("paused", damaged).write_bytes(b"")
    before = tiny.contents(Path("paused"))
    assert "damaged" in command(*narrow_run, fails=True).message
    assert tiny.contents(Path("paused")) == before


@pytest.fixture
def leaky(command, tmp_path):
    shutil.copytree(STORED / "bart", tmp_path / "bart")
    shutil.copytree(STORED.with_name("v2-leaky"), tmp_path, dirs_exist_ok=True)
    return ["--dataset=splits", "--model=bart", "--max-len=8", "--device=cpu", "--precision=fp32"]


@pytest.mark.parametrize("out", [[], ["--out=runs/splits-rteafor-00000000"]])
def test_a_paused_run_keeps_its_rows_and_is_not_scored_on_what_it_learned(command, leaky, out):
    Path("runs").mkdir()
    run = Path("paused").rename("runs/splits-rteafor-00000000")
    done = command(
        *leaky, "--epochs=1", "--batch-size=2", "--lr=0.05", "--save-every=2", "--resume", *out
    )
    logs = map(tiny.read_jsonl, [run / "log.jsonl", Path("uninterrupted.jsonl")])
    ours, theirs = ([line["loss"] for line in log] for log in logs)
    assert ours == pytest.approx(theirs, rel=1e-4) and "(4 rows)" in done.out
    assert "learned 3 of 7 rows" in command("evaluate", *leaky, "--model", run).err


def test_a_paused_run_reads_a_tsvs_quotes_as_it_did(command, stopped, tmp_path):
    shutil.copytree(STORED / "bart", tmp_path / "bart")
    shutil.copytree(STORED.with_name("v3-tsv"), tmp_path, dirs_exist_ok=True)
    flags = "--dataset quotes.tsv --model bart --steps 6 --batch-size 4 --lr 0.05 --max-len 8"
    flags = *flags.split(), "--device=cpu", "--precision=fp32", "--out=paused"
    stopped(1, *flags, "--resume")
    assert "ROUGE-1" in command(*flags).out
    logs = map(tiny.read_jsonl, [Path("paused/log.jsonl"), Path("uninterrupted.jsonl")])
    ours, theirs = ([line["loss"] for line in log] for log in logs)
    assert ours == pytest.approx(theirs, rel=1e-4)


def test_an_old_evaluation_opens_and_is_not_replaced_by_another(command, leaky):
    before = Path("evaluated/predictions.jsonl").read_bytes()
    assert "test split" in command("score", "evaluated").out
    command("evaluate", *leaky, "--out=evaluated")
    refused = command("evaluate", *leaky, "--model=paused", "--out=evaluated", fails=True)
    assert "the model differed" in refused.message
    assert Path("evaluated/predictions.jsonl").read_bytes() == before


@pytest.mark.draws
def test_the_first_releases_comparison_is_drawn_again_as_the_changelog_says(command, tmp_path):
    shutil.copytree(STORED.with_name("v1-compare"), tmp_path / "runs/compare-5cb74130")
    words = "compare", "--demo", "--redraw"
    assert "with --out" in command(*words, main=experiments, fails=True).message
    out = command(*words, "--out", "runs/compare-5cb74130", main=experiments).out
    assert "R-TeaFor minus teacher forcing" in out and "figure4.png" in out
