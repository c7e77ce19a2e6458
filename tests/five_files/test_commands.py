"""train, evaluate and summarize, as a user types them."""

import json
import re
import shutil
from dataclasses import replace
from functools import partial

import pytest
import tiny
import torch

import rteafor
from bench.workload import BART, PEGASUS
from rteafor.beam import Search
from rteafor.support import flags, scores
from rteafor.support.flags import follows_the_paper
from rteafor.support.scores import published_scores


def test_a_run_leaves_what_it_promises(command, train_flags, pairs_folder, tmp_path):
    result = command(*train_flags)
    [run] = (tmp_path / "runs").iterdir()
    assert re.fullmatch(rf"{pairs_folder.name}-rteafor-[0-9a-f]{{8}}", run.name)
    results = {"log.jsonl", "metrics.json", "predictions.jsonl", "run.json"}
    assert {name for name in tiny.contents(run) if "/" not in name} == results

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
    for shown in "--beam-size=4", "validation ROUGE-1", "<mask>", "reference:":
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


@pytest.mark.long
def test_compiling_changes_nothing(command, steady_flags, tmp_path, monkeypatch):
    """Traced as on a GPU, but run by torch's plain kernels, so that no compiler is needed."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    for name, more in {"plain": [], "compiled": ["--compile"]}.items():
        command(*steady_flags, "--steps", 2, "--out", name, *more)
        assert bool(graphs) == (name == "compiled")
    logs = [tiny.read_jsonl(tmp_path / name / "log.jsonl") for name in ("plain", "compiled")]
    plain, compiled = ([line["loss"] for line in log] for log in logs)
    assert compiled == pytest.approx(plain, rel=1e-5)


def test_validation_loss_is_the_true_views_nll_under_any_method(command, train_flags, tmp_path):
    losses = []
    for method in "rteafor", "teacher-forcing":
        command(*train_flags, "--lr", 0, "--method", method, "--out", method)
        losses.append(tiny.read_jsonl(tmp_path / method / "log.jsonl")[-1]["validation_loss"])
    summarizer = rteafor.load("rteafor")
    batcher = replace(tiny.batcher(summarizer), max_target_len=16)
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
    assert len(rteafor.load("run").model.head.weight) == size


def test_a_trained_model_carries_its_runs_search_settings(
    command, train_flags, hf_folders, pairs_folder, tmp_path
):
    start = shutil.copytree(hf_folders["bart"], tmp_path / "start")
    own = {"num_beams": 2, "min_length": 9, "max_length": 11, "no_repeat_ngram_size": 0}
    tiny.edit_json(start / "generation_config.json", **own)
    released = rteafor.load("start").search
    assert released == Search(64, 2, 9, 11, 1.0, 0, False, forced_bos=None, forced_eos=2)

    command(*train_flags, "--model", start, "--beam-size", 3, "--out", "run")
    assert rteafor.load("run").search == Search(64, 3, 0, 12, forced_bos=0, forced_eos=2)
    flags = "--model", "run", "--out", "again", "--precision", "fp32", "--device", "cpu"
    command("evaluate", "--dataset", pairs_folder, *flags)
    first, second = (tmp_path / name / "predictions.jsonl" for name in ("run", "again"))
    assert first.read_bytes() == second.read_bytes()


def test_flags_beat_the_preset_which_beats_the_checkpoint(hf_folders, tmp_path):
    summarizer = rteafor.untrained(tiny.pairs(4))
    summarizer.search = Search(beam_size=8, max_len=142)
    summarizer.save(tmp_path)

    def search(**typed):
        return rteafor.load_to_search(typed | {"model": str(tmp_path)})[1].search

    assert search(dataset="mine").max_len == 142
    with pytest.warns(UserWarning, match="replaces the model's own --beam-size 8 --max-len 142"):
        assert search(dataset="xsum").max_len == 64
    assert search(dataset="mine", preset="cnndm").max_len == 128
    assert search(dataset="xsum", max_len=9).max_len == 9


def test_a_run_stops_early_only_if_asked_and_its_model_keeps_that_search(command, train_flags):
    command(*train_flags, "--out", "usual")
    command(*train_flags, "--early-stopping", "--out", "early")

    def stops_early(model, **typed):
        flags = typed | {"model": model, "dataset": "mine"}
        return rteafor.load_to_search(flags)[1].search.early_stopping

    assert stops_early("early") and not stops_early("usual")
    assert not stops_early("early", early_stopping=False)
    _, search = rteafor.make_recipe(BART, rteafor.PRESETS["xsum"], {"early_stopping": False})
    assert not search.early_stopping


def test_a_checkpoint_with_no_lengths_of_its_own_is_not_cut_at_20(hf_folder):
    assert rteafor.load(hf_folder).search.max_len == 128


@pytest.mark.parametrize(
    ("dataset", "table_3"),
    [("xsum", (70_000, 512, 64, 5, 64)), ("cnndm", (50_000, 1024, 128, 3, 128))],
)
@pytest.mark.parametrize(("config", "lr"), [(BART, 3e-5), (PEGASUS, 1e-4)], ids=["bart", "pegasus"])
def test_nothing_typed_is_the_papers_recipe(config, lr, dataset, table_3):
    r, s = rteafor.make_recipe(config, rteafor.PRESETS[dataset], {})
    r = r.for_rows(200_000)
    assert (r.steps, r.max_source_len, r.max_target_len, s.beam_size, s.max_len) == table_3
    assert (r.lr, r.warmup, r.batch_size, r.alpha, r.beta) == (lr, 500, 16, 0.04, 0.4)
    assert (r.label_smoothing, r.weight_decay, s.min_len, s.length_penalty) == (0.1, 0.01, 0, 1)
    assert s.early_stopping == (config is BART)

    assert follows_the_paper({"dataset": dataset, "seed": 1, "precision": "fp16"})
    [row] = published_scores(dataset, scores.BART, "rteafor").values()
    assert tuple(row.values()) == scores.TABLE_1[dataset, scores.BART, "rteafor"]
    assert not follows_the_paper({"alpha": 0.1}) and not follows_the_paper({"limit": 9})
    assert not published_scores(dataset, "facebook/bart-base", "rteafor")


@pytest.mark.parametrize(
    ("preset", "chosen", "expected"),
    [
        (None, {}, (300, 30, 1024, 128)),
        (None, {"warmup": 200, "max_target_len": 256}, (300, 200, 1024, 256)),
        ("xsum", {"max_target_len": 256}, (70_000, 500, 512, 256)),
        ("xsum", {"epochs": 2, "max_target_len": 256, "max_len": 30}, (200, 20, 512, 30)),
    ],
)
def test_the_steps_and_the_lengths_that_nobody_chose(preset, chosen, expected):
    recipe, search = rteafor.make_recipe(BART, rteafor.PRESETS.get(preset, {}), chosen)
    recipe = recipe.for_rows(1600)
    assert (recipe.steps, recipe.warmup, recipe.max_source_len, search.max_len) == expected


def test_evaluate_gives_one_prediction_per_row_in_order(command, hf_folder, tmp_path):
    documents = ["The mill", "", "The bridge in York was cleaned. " * 50, "The mill"]
    tiny.write_jsonl(tmp_path / "rows.jsonl", [{"text": document} for document in documents])
    flags = "--model", hf_folder, "--preset", "xsum", "--min-len", 9, "--max-len", 9
    err = command("evaluate", "--dataset", "rows.jsonl", *flags, "--out", "run").err
    predictions = tiny.read_jsonl(tmp_path / "run/predictions.jsonl")
    assert [row["id"] for row in predictions] == ["1", "2", "3", "4"]
    assert [bool(row["prediction"]) for row in predictions] == [True, False, True, True]
    assert predictions[0]["prediction"] == predictions[3]["prediction"]
    assert "512, but this model has only 64" in err and "1 of 4 documents are cut at 64" in err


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
        ("--model ./absent", "no folder ./absent"),
        ("--model .", "config.json"),
        ("--method rdrop", "Choose from"),
        ("--beta 1.5", "from 0 to 1"),
        ("--lr nan", "not a number"),
        ("--batch-size 0", "at least 1"),
        ("--epochs 1", "both set the length"),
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
    for name in flags.COMMANDS:
        assert f" {name} " in command(name, "--help").out
    assert "higher favours longer" in " ".join(command("--help").out.split())
    assert "choose from train, evaluate" in command("trian", fails=True).message


@pytest.mark.long
def test_the_demo_learns_to_read(command, tmp_path):
    result = command("--dataset", "demo", "--device", "cpu", "--out", "run")
    rouge2 = json.loads((tmp_path / "run/metrics.json").read_bytes())["rouge2"]
    [others] = [line for line in result.out.splitlines() if line.startswith("other documents'")]
    assert rouge2 > max(40, float(others.split()[-3]) + 20)
    assert "<mask>" in result.err and result.out.count("summary:") == 3


@pytest.mark.parametrize("row", rteafor.TABLE_3)
def test_each_row_of_table_3_takes_effect(row):
    preset = rteafor.PRESETS["xsum"]
    recipe, search = rteafor.make_recipe(BART, preset | {row: preset[row] + 1}, {})
    assert (vars(search) | vars(recipe))[row] == preset[row] + 1


def test_dropout_sets_the_main_rate_alone(command, pairs_folder):
    flags = "--dataset", pairs_folder, "--model", "tiny", "--steps", 2, "--max-len", 5
    plain, same, higher = (
        (tiny.folder_of(command(*flags, *more)) / "log.jsonl").read_bytes()
        for more in ([], ["--dropout", 0.1], ["--dropout", 0.2])
    )
    assert plain == same != higher


def test_the_views_that_are_printed_are_those_of_the_method_that_runs(
    command, train_flags, monkeypatch
):
    def all_but_the_first_word(tokens, mask_id, *_):
        return torch.cat([tokens[:, :3], torch.full_like(tokens[:, 3:], mask_id)], dim=1)

    monkeypatch.setattr(rteafor, "mask_tokens", all_but_the_first_word)
    err = command(*train_flags, "--steps=1").err
    assert re.search(r"unmasked: +(\S+) .*\n +masked: +\1( <mask>)+\n", err)
    assert "unmasked:" not in command(*train_flags, "--steps=1", "--method=teacher-forcing").err


def test_the_advice_for_empty_summaries_suits_any_command(command, train_flags, pairs_folder):
    assert "and for long enough" in command(*train_flags, "--max-len=3", "--out=run").err
    err = command("summarize", "--model=run", pairs_folder / "test.jsonl").err
    assert "came out empty" in err and "--lr" not in err
