"""train, evaluate and summarize, as a user types them."""

import json
import re
import shutil
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import tiny
import torch
from safetensors.torch import load_file

import rteafor
from app import cli
from app.runs import identity, models
from app.scoring import paper
from app.settings import search_of
from beam import Search


def test_a_run_leaves_what_it_promises(command, train_flags, pairs_folder, tmp_path):
    result = command(*train_flags)
    [run] = (tmp_path / "runs").iterdir()
    assert re.fullmatch(rf"{pairs_folder.name}-rteafor-[0-9a-f]{{8}}", run.name)
    results = {"log.jsonl", "metrics.json", "predictions.jsonl", "run.json"}
    assert {name for name in tiny.contents(run) if not name.startswith("model/")} == results

    log = tiny.read_jsonl(run / "log.jsonl")
    assert [line["step"] for line in log] == [1, 2, 3, 4, 5, 6]
    assert [line["step"] for line in log if "validation_loss" in line] == [3, 6]
    assert all(line["loss"] == pytest.approx(line["nll"] + 0.04 * line["kl"]) for line in log)
    rows, predictions = map(
        tiny.read_jsonl, (pairs_folder / "test.jsonl", run / "predictions.jsonl")
    )
    assert [(p["id"], p["reference"]) for p in predictions] == [
        (r["id"], r["summary"]) for r in rows
    ]
    metrics = json.loads((run / "metrics.json").read_bytes())
    assert json.loads(command("score", run / "predictions.jsonl", "--json").out) == metrics
    record = json.loads((run / "run.json").read_bytes())
    assert record["settings"]["lr"] == 1e-3 and record["versions"]["torch"] == torch.__version__

    assert f"{metrics['rouge1']:.2f}" in result.out and "the paper" not in result.out
    for shown in "--beam-size=4", "validation loss", "<mask>", "reference:", "Truncated":
        assert shown in result.err


def test_a_finished_run_is_shown_again_and_a_changed_command_starts_its_own(
    command, train_flags, tmp_path
):
    first = command(*train_flags)
    before = tiny.contents(tmp_path)
    again = command("train", *train_flags, "--max-tokens", 99)
    assert again.out == first.out and "is finished" in again.err
    assert tiny.contents(tmp_path) == before
    command(*train_flags, "--method", "Teacher-Forcing")
    [log] = tmp_path.glob("runs/*-teacher-forcing-*/log.jsonl")
    assert all(line["kl"] == 0 for line in tiny.read_jsonl(log))


def test_the_printed_settings_can_be_typed(command, hf_folders, pairs_folder):
    first = command("--dataset", pairs_folder, "--model", hf_folders["bart"], "--epochs", 1)
    assert command(*re.findall(r"--[\w-]+=\S+", first.err)).out == first.out


def test_compiling_changes_nothing(command, train_flags, tmp_path, monkeypatch):
    """Traced as on a GPU, but run by torch's plain kernels, so that no compiler is needed."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    for name, more in {"plain": [], "compiled": ["--compile"]}.items():
        command(*train_flags, "--dropout", 0, "--out", name, *more)
    logs = [tiny.read_jsonl(tmp_path / name / "log.jsonl") for name in ("plain", "compiled")]
    plain, compiled = ([line["loss"] for line in log] for log in logs)
    assert compiled == pytest.approx(plain, rel=1e-5)


def test_the_best_weights_are_kept_not_the_last(command, train_flags, monkeypatch):
    losses, weights = iter([3.0, 1.0, 2.0]), []

    def validation_loss(model, batches, dtype):
        weights.append(model.head.weight.detach().clone())
        return next(losses)

    monkeypatch.setattr(rteafor, "validation_loss", validation_loss)
    assert "Using update 4" in command(*train_flags, "--save-every", 2, "--out", "run").err
    kept = load_file("run/model/model.safetensors")["head.weight"]
    assert [torch.equal(kept, candidate) for candidate in weights] == [False, True, False]


def test_validation_loss_is_the_true_views_nll_under_any_method(command, train_flags, tmp_path):
    losses = []
    for method in "rteafor", "teacher-forcing":
        command(*train_flags, "--lr", 0, "--method", method, "--out", method)
        losses.append(tiny.read_jsonl(tmp_path / method / "log.jsonl")[-1]["validation_loss"])
    summarizer = models.load("rteafor")
    batcher = replace(tiny.batcher(summarizer), max_target_len=64)
    batch = batcher.collate([batcher.example(*pair) for pair in tiny.pairs(13)[10:]], 1)
    logits = summarizer.model(batch.source, batch.source_mask, batch.prefix[:, None])
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 2), batch.labels.flatten())
    assert losses == pytest.approx([expected.item()] * 2, rel=1e-5)


def test_a_bart_with_no_mask_row_trains_and_keeps_its_vocabulary(
    command, train_flags, hf_folders, tmp_path
):
    folder = shutil.copytree(hf_folders["bart"], tmp_path / "no-mask")
    size = tiny.hf_config(folder).vocab_size - 1
    tiny.hf_model("bart", size).save_pretrained(folder)
    assert "<unk> (id 3) stands in" in command(*train_flags, "--model", folder, "--out", "run").err
    assert len(models.load("run").model.head.weight) == size


def test_a_trained_model_carries_its_runs_search_settings(
    command, train_flags, hf_folders, pairs_folder, tmp_path
):
    start = shutil.copytree(hf_folders["bart"], tmp_path / "start")
    own = {"num_beams": 2, "min_length": 9, "max_length": 11, "no_repeat_ngram_size": 0}
    tiny.edit_json(start / "generation_config.json", **own)
    released = models.load("start").search
    assert released == Search(64, 2, 9, 11, 1.0, 3, False, forced_bos=None, forced_eos=2)

    command(*train_flags, "--model", start, "--beam-size", 3, "--out", "run")
    assert models.load("run").search == Search(64, 3, 0, 12, forced_bos=0, forced_eos=2)
    flags = "--model", "run", "--out", "again", "--precision", "fp32", "--device", "cpu"
    command("evaluate", "--dataset", pairs_folder, *flags)
    first, second = (tmp_path / name / "predictions.jsonl" for name in ("run", "again"))
    assert first.read_bytes() == second.read_bytes()


@pytest.fixture
def large(hf_folder):
    return replace(models.load(str(hf_folder)).model.config, max_positions=1024)


def test_flags_beat_the_preset_which_beats_the_checkpoint(large):
    own = Search(beam_size=8, max_len=142, length_penalty=2.0)
    assert search_of({"dataset": "mine"}, own, large).max_len == 142
    assert search_of({"dataset": "xsum"}, own, large).max_len == 64
    assert search_of({"dataset": "mine", "preset": "cnndm"}, own, large).max_len == 128
    assert search_of({"dataset": "xsum", "max_len": 9}, own, large).max_len == 9


def test_a_checkpoint_with_no_lengths_of_its_own_is_not_cut_at_20(hf_folder):
    assert models.load(str(hf_folder)).search.max_len == 128


@pytest.mark.parametrize(
    ("dataset", "table_3"),
    [("xsum", (70_000, 512, 64, 5, 64)), ("cnndm", (50_000, 1024, 128, 3, 128))],
)
def test_nothing_typed_is_the_papers_recipe(large, dataset, table_3):
    model, lr = (paper.BART, 3e-5) if large.family == "bart" else (paper.PEGASUS, 1e-4)
    settings = tiny.in_force({"dataset": dataset, "model": model}, large)
    s = SimpleNamespace(**settings)
    assert (s.steps, s.max_source_len, s.max_target_len, s.beam_size, s.max_len) == table_3
    assert (s.lr, s.warmup, s.batch_size, s.alpha, s.beta) == (lr, 500, 16, 0.04, 0.4)
    assert (s.label_smoothing, s.weight_decay, s.min_len, s.length_penalty) == (0.1, 0.01, 0, 1)

    row = paper.TABLE_1[dataset, model, "rteafor"]
    assert (
        tuple(identity.published_scores(settings | {"seed": 1, "precision": "fp16"}).values())
        == row
    )
    for change in {"alpha": 0.1}, {"limit": 9}, {"model": "facebook/bart-base"}, {"dataset": "x"}:
        assert identity.published_scores(settings | change) is None


def test_without_a_preset_three_epochs_and_a_tenth_for_warm_up(large):
    assert rteafor.make_recipe(large).for_rows(1600) == (300, 30)
    assert rteafor.make_recipe(large, warmup=200).for_rows(1600) == (300, 200)
    assert rteafor.make_recipe(large, "xsum", epochs=2).for_rows(1600) == (200, 20)


def test_evaluate_gives_one_prediction_per_row_in_order(command, hf_folder, tmp_path):
    documents = ["The mill", "", "The bridge in York was cleaned. " * 50, "The mill"]
    tiny.write_jsonl(tmp_path / "rows.jsonl", [{"text": document} for document in documents])
    flags = "--model", hf_folder, "--preset", "xsum", "--min-len", 9, "--max-len", 9
    err = command("evaluate", "--dataset", "rows.jsonl", *flags, "--out", "run").err
    predictions = tiny.read_jsonl(tmp_path / "run/predictions.jsonl")
    assert [row["id"] for row in predictions] == ["1", "2", "3", "4"]
    assert [bool(row["prediction"]) for row in predictions] == [True, False, True, True]
    assert predictions[0]["prediction"] == predictions[3]["prediction"]
    assert "Lowering --max-source-len from 512" in err and "(33.3%) are truncated" in err


def test_summarize_prints_a_line_per_document(command, script, hf_folders, tmp_path):
    documents = {"a.txt": "The mill\nin York.", "b.txt": "", "c.txt": "A storm closed it."}
    for name, text in documents.items():
        (tmp_path / name).write_text(text)
    flags = "--model", hf_folders["bart"], "--min-len", 9, "--max-len", 9
    lines = command("summarize", *flags, *documents).out.splitlines()
    assert [bool(line) for line in lines] == [True, False, True]
    piped = script(tiny.ROOT / "rteafor.py", "summarize", *flags, "-", PYTHONUTF8="1")
    assert piped.communicate(documents["c.txt"])[0].splitlines() == lines[2:]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--dataset xsun", "no file or folder xsun"),
        ("--dataset absent/train.csv", "no file or folder absent/train.csv"),
        ("--model ./absent", "./absent: there is no such folder"),
        ("--model .", "config.json"),
        ("--method rdrop", "choose from"),
        ("--beta 1.5", "from 0 to 1"),
        ("--lr nan", "not a number"),
        ("--batch-size 0", "at least 1"),
        ("--epochs 1", "not allowed with"),
        ("--device tpu", "Set --device to"),
        ("--encoding klingon", "no text encoding"),
        ("--max-source-len 65", "only 64 positions"),
        ("--min-len 13", "above --max-len 12"),
        ("--source-column story", "The columns are 'id', 'document', 'summary'"),
        ("--out caf\udce9", "not UTF-8"),
        ("--batch_size=3", "try --batch-size"),
        ("--source-column summary --target-column summary", "named as both columns"),
    ],
)
def test_a_mistake_gets_a_short_message_before_any_work(
    command, train_flags, tmp_path, words, message
):
    result = command(*train_flags, *words.split(), fails=True)
    assert message in result.message and len(result.message) < 300
    assert not result.out and not list(tmp_path.iterdir())


def test_a_reader_that_has_gone_is_no_error(script, hf_folders):
    words = "summarize", "--model", hf_folders["bart"], "-"
    process = script(tiny.ROOT / "rteafor.py", *words, PYTHONUNBUFFERED="")
    process.stdout.close()
    assert "rror" not in process.communicate("The mill")[1]
    assert process.returncode == 141


def test_help(command):
    assert "--dataset is required" in command(fails=True).message
    for name in cli.COMMANDS:
        assert f" {name} " in command(name, "--help").out
    assert "higher favours longer" in " ".join(command("--help").out.split())
    assert "choose from train, evaluate" in command("trian", fails=True).message


def test_the_demo_learns_to_read(command, tmp_path):
    result = command("--dataset", "demo", "--device", "cpu", "--out", "run")
    rouge2 = json.loads((tmp_path / "run/metrics.json").read_bytes())["rouge2"]
    [others] = [line for line in result.out.splitlines() if line.startswith("other documents'")]
    assert rouge2 > max(40, float(others.split()[-3]) + 20)
    assert "<mask>" in result.err and result.out.count("summary:") == 3
