"""Every recipe for a few steps, and the measurements behind Figures 3 and 4."""

import json
import shlex
import shutil
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F

import rteafor
from app import cli
from app.files import demo
from app.runs import evaluating, identity, models, training
from app.scoring import paper
from experiments import curves, damage, exposure, measures, study, sweeps
from experiments.cli import main
from experiments.recipes import RECIPES

BRIEF = ["--steps", 2, "--batch-size", 4, "--max-len", 8, "--limit", 4, "--precision", "fp32"]


@pytest.fixture
def experiment(command, monkeypatch):
    monkeypatch.setattr(demo, "SIZES", {"train": 60, "validation": 4, "test": 4})
    return partial(command, main=main)


def results(folder="out"):
    return json.loads(Path(folder, "results.json").read_bytes())


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_runs_on_the_demo_and_draws_from_its_numbers(experiment, name):
    seeds = ["--seeds", 1] if RECIPES[name].seeds else []
    out = experiment(name, "--demo", *BRIEF, *seeds, "--out", "out").out
    assert "synthetic" in out and results()["format_version"] == 1
    made = [json.loads(path.read_bytes()) for path in Path("runs").glob("*/run.json")]
    trained = [run for run in made if run["command"] == "train"]
    assert len(trained) == len(results()["commands"]) > 0

    drawn = tiny.contents(Path("out"))
    pictures = [file for file in drawn if file.endswith((".png", ".pdf"))]
    kinds = Counter(Path(file).suffix for file in pictures)
    assert kinds[".png"] == kinds[".pdf"] and bool(pictures) == bool(RECIPES[name].plots)
    for file in ["report.txt", *pictures]:
        Path("out", file).unlink()
    assert experiment(name, "--redraw", "--out", "out").out == out
    assert tiny.contents(Path("out")) == drawn


def listed(experiment, *words):
    lines = experiment(*words, "--list").out.splitlines()
    return [cli.parse("train", shlex.split(line)[3:]) for line in lines]


@pytest.mark.parametrize(
    ("name", "runs"),
    {"table2": 5, "figure2": 21, "figure3": 4, "figure4": 4, "figure5": 5, "figure6": 15}.items(),
)
def test_the_ablations_are_bart_base_on_xsum(experiment, name, runs):
    found = listed(experiment, name)
    assert len({str(flags) for flags in found}) == len(found) == runs
    assert {(f["dataset"], f["model"]) for f in found} == {("xsum", "facebook/bart-base")}


def test_table_1_lists_the_papers_own_settings(experiment, hf_folders):
    published = []
    for flags in listed(experiment, "table1"):
        family = "pegasus" if flags["model"] == paper.PEGASUS else "bart"
        config = replace(models.configuration(str(hf_folders[family])), max_positions=1024)
        published.append(tuple(identity.published_scores(tiny.in_force(flags, config)).values()))
    assert published == list(paper.TABLE_1.values())


def test_finished_work_is_shared_and_never_done_again(experiment, command, monkeypatch):
    first = experiment("compare", "--demo", *BRIEF, "--seeds", 1).out
    assert "cannot tell this run of R-TeaFor and this run of teacher forcing apart" in first
    monkeypatch.setattr(training, "Training", None)
    monkeypatch.setattr(evaluating, "predict", None)
    monkeypatch.setattr(exposure, "follow", None)
    assert experiment("compare", "--dataset", "demo", *BRIEF, "--seeds", 1).out == first
    experiment("table1", "--demo", *BRIEF)
    assert "is finished" in command("--dataset", "demo", *BRIEF).err


def test_compare_gives_the_interval_that_score_does(experiment, command, train_flags):
    experiment("compare", *train_flags, "--seeds", 1, "--alpha", 5, "--out", "out")
    [ours], [theirs] = (Path("runs").glob(f"*-{name}-*") for name in ("rteafor", "teacher-forcing"))
    expected = json.loads(command("score", ours, "--against", theirs, "--json").out)
    assert results()["differences"]["R-TeaFor"]["intervals"] == expected
    assert ["--alpha" in line for line in results()["commands"]] == [False, True]


def test_compare_takes_methods_sweeps_and_baselines(experiment):
    def planned(words):
        return [
            (flags.get("method"), flags.get("alpha"), flags.get("lr"))
            for flags in listed(experiment, *words.split(), "--demo", "--seeds", 1)
        ]

    ours = [("rteafor", alpha, None) for alpha in (0.04, 0.3, 1)]
    assert planned("compare --alpha 0.04 0.3 1") == [("teacher-forcing", None, None), *ours]
    assert planned("--method RTeaFor --alpha=0.04,0.3,1 compare") == ours
    assert planned("compare --method rteafor --baseline augmentation --lr 1 2") == [
        (method, None, lr) for method in ("augmentation", "rteafor") for lr in (1, 2)
    ]


@pytest.mark.parametrize(
    ("baselines", "expected"),
    [
        (["teacher-forcing"], [(2, 0), (3, 1)]),  # each against the row of its own rate
        (["R-TeaFor, lr 2"], [(0, 3), (1, 3), (2, 3)]),
        (["rteafor", "teacher forcing"], [(0, 2), (1, 3)]),  # and no pair twice
    ],
)
def test_which_rows_are_subtracted(baselines, expected):
    rows = sweeps.rows(["teacher-forcing", "rteafor"], {"lr": ["1", "2"]})
    labels = list(rows)
    assert sweeps.pairs(rows, baselines) == [(labels[a], labels[b]) for a, b in expected]


def test_a_users_own_setting_trains_no_other_method_again(monkeypatch):
    monkeypatch.setitem(rteafor.METHODS, "mine", lambda model, batch, *, floor, steps: None)
    monkeypatch.setattr(sweeps, "SWEPT", [*sweeps.SWEPT, "floor"])
    rows = sweeps.rows(["pairwise", "mine"], {"floor": ["1", "2"], "steps": ["3"]})
    assert list(rows) == ["pairwise, steps 3", "mine, floor 1, steps 3", "mine, floor 2, steps 3"]


def test_every_measure_uses_every_seed(experiment, train_flags):
    flags = "compare", *train_flags, "--min-len", 9, "--method", "pairwise", "rteafor"
    for seed in 0, 1:
        experiment(*flags, "--seeds", 1, "--seed", seed, "--out", seed)
    out = experiment(*flags, "--seeds", 2, "--out", "out").out
    assert out.count("R-TeaFor minus pairwise") == 1 and "above 0.75" not in out
    for kind, key in [("exposure", "means"), ("exposure", "outputs"), ("curves", "kl")]:
        first, second, both = (results(name)[kind]["R-TeaFor"][key] for name in ("0", "1", "out"))
        assert first != second and both == pytest.approx(np.mean([first, second], 0), abs=1e-3)
    first, second, both = (results(x)["damage"]["R-TeaFor"]["seeds"] for x in ("0", "1", "out"))
    assert both == first + second
    assert all("document" in row and "with seed" in row["id"] for row in results()["samples"])


def test_a_study_goes_on_from_its_kept_scores_alone(experiment, train_flags):
    flags = "pretrained", *train_flags, "--train-limit", 8, "--seeds"
    first = experiment(*flags, 1, "--out", "out").out
    saved = b"".join(tiny.contents(Path("out/kept")).values())
    assert not any(tiny.record(row)["summary"].encode() in saved for row in range(18))
    shutil.rmtree("runs")
    assert experiment(*flags, 1, "--out", "out").out == first
    assert "R-TeaFor minus masking alone" in first and not list(Path("runs").glob("*/run.json"))

    Path("out/kept/r-teafor-seed-0.json").unlink()
    experiment(*flags, 1, "--out", "out")
    [log] = Path("runs").glob("*/log.jsonl")
    assert [line["examples"] for line in tiny.read_jsonl(log)] == [4] * 6  # of 8 rows, not 10
    assert "another run" in experiment(*flags, 1, "--out", "out", "--lr", 1, fails=True).message


def test_a_study_names_the_runs_that_another_machine_made(experiment, train_flags):
    flags = "pretrained", *train_flags, "--seeds", 1, "--out", "out"
    assert "do not compare" not in experiment(*flags).out
    kept = Path("out/kept/r-teafor-seed-0.json")
    kept.write_text(kept.read_text().replace('"precision":"fp32"', '"precision":"bf16"'))
    assert "bf16:\n    R-TeaFor, seeds 0\n\n" in experiment(*flags).out


def test_the_study_tunes_on_validation_rows_and_scores_two_sets_of_weights(
    experiment, train_flags, monkeypatch
):
    monkeypatch.setattr(study, "RATES", [0.0, 1e-2])
    flags = [*train_flags, "--max-source-len", 32, "--seeds", 2, "--out", "out"]
    del flags[flags.index("--lr") : flags.index("--lr") + 2]
    experiment("study", *flags)
    records = [json.loads(path.read_bytes()) for path in Path("runs").glob("*/run.json")]
    splits = Counter((record["command"], record["settings"]["split"]) for record in records)
    assert splits == {("train", "validation"): 6, ("evaluate", "test"): 8}

    lines = tiny.read_jsonl(Path("out/scores.jsonl"))
    assert [line["id"] for line in lines] == ["013", "014", "015", "016", "017"]
    for label, row in results()["rows"].items():
        tried = results()["rates"][label.partition(",")[0]]
        assert {run["lr"] for run in row["runs"]} == {float(min(tried, key=tried.get))} == {1e-2}
        by_seed = np.mean([line[label] for line in lines], axis=0)[:, 0]
        assert by_seed == pytest.approx([run["rouge1"] for run in row["runs"]], abs=1e-3)
    assert list(results()["differences"]) == ["R-TeaFor, best", "R-TeaFor, last"]
    saved = b"".join(tiny.contents(Path("out")).values())
    assert not any(tiny.record(row)["summary"].encode() in saved for row in range(18))


def test_curves_are_drawn_from_runs_that_are_still_going(experiment, command, train_flags):
    command(*train_flags, "--out", "whole")
    Path("going").mkdir()
    first, second, *_ = Path("whole/log.jsonl").read_text().splitlines()
    Path("going/log.jsonl").write_text(f"{first}\n{second[:20]}")
    picture = Path(experiment("curves", "whole", "going").out.strip())
    assert picture.read_bytes().startswith(b"\x89PNG")
    log = tiny.read_jsonl(Path("whole/log.jsonl"))
    assert curves.read(Path("going"))["kl"] == [[1], [round(log[0]["kl"], 4)]]
    assert curves.read(Path("whole"))["validation_loss"][0] == [3, 6]
    assert "has no log.jsonl" in experiment("curves", "absent", fails=True).message


def test_damaged_prefixes_have_wrong_words_at_their_rates_and_in_any_batch(hf_folder, monkeypatch):
    summarizer, seen = models.load(str(hf_folder)), []
    model, batcher = summarizer.model, tiny.batcher(summarizer)
    examples = [batcher.example(*pair) for pair in tiny.pairs(200)]
    alone = damage.measure(model, batcher, examples[:20], size=1)
    assert all(map(np.array_equal, alone, damage.measure(model, batcher, examples[:20])))

    decode = model.decode
    monkeypatch.setattr(model, "decode", lambda s, x: seen.append(x[0, 0]) or decode(s, x))
    damage.measure(model, batcher, examples, size=1)
    views = torch.stack([torch.cat(seen[n :: len(damage.CONDITIONS)]) for n in range(5)])
    is_given = torch.isin(views[0], torch.tensor([model.config.start_id, *tiny.kept(summarizer)]))
    wrong = views != views[0]
    assert not wrong[:, is_given].any() and torch.equal(wrong[1:3], wrong[3:])
    shares = [share for _, share in damage.CONDITIONS]
    assert wrong[:, ~is_given].float().mean(1).tolist() == pytest.approx(shares, abs=0.025)
    words = {token for example in examples for token in example.target.ids}
    control = {*tiny.kept(summarizer), summarizer.mask_id, summarizer.tokenizer.eos_id}
    assert set(views[2][wrong[2]].tolist()) <= words and not control & set(views[wrong].tolist())


def test_accuracy_after_damage_is_a_share_of_all_tokens(hf_folder):
    summarizer = models.load(str(hf_folder))
    summarizer.model.head.bias[summarizer.tokenizer.eos_id] = 100  # right once in each summary
    batcher = tiny.batcher(summarizer)
    examples = [batcher.example(*pair) for pair in tiny.pairs(9)]
    found = damage.percentages(damage.measure(summarizer.model, batcher, examples)).mean(0)
    assert found == pytest.approx([100 * 9 / batcher.count_labels(examples)] * 5)


def test_lengths_are_searched_on_held_out_validation_rows_alone(experiment, train_flags, tmp_path):
    file = tiny.write_jsonl(tmp_path / "all.jsonl", [tiny.record(row) for row in range(30)])
    out = experiment("lengths", *train_flags, "--dataset", file, "--out", "out").out
    decoded = [tiny.read_jsonl(path) for path in Path("runs").glob("*/predictions.jsonl")]
    [ids] = {tuple(row["id"] for row in rows) for rows in decoded}
    assert len(decoded) == 1 + 27 and len(ids) == 3
    records = [json.loads(path.read_bytes()) for path in Path("runs").glob("*/run.json")]
    assert {record["settings"]["split"] for record in records} == {"validation"}
    [tried] = results()["lengths"].values()
    assert tried[0]["mean"] == max(trial["mean"] for trial in tried)
    assert f"split: --min-len {tried[0]['flags']['min_len']} --max-len" in out


def test_edited_data_gets_a_remedy_that_works(experiment, train_flags, tmp_path):
    flags = "compare", *train_flags, "--seeds", 1, "--dataset"
    experiment(*flags, tiny.write_jsonl(tmp_path / "a.jsonl", list(map(tiny.record, range(30)))))
    edited = tiny.write_jsonl(tmp_path / "a.jsonl", list(map(tiny.record, range(31))))
    assert "a new name" in experiment(*flags, edited, fails=True).message
    experiment(*flags, edited.rename(tmp_path / "b.jsonl"))


def test_figure_4_takes_any_trained_models(experiment, hf_folders, pairs_folder):
    names = [str(folder) for folder in hf_folders.values()]
    experiment("figure4", "--dataset", pairs_folder, "--trained", *names, "--out", "out")
    assert list(results()["exposure"]) == names and not list(Path("runs").glob("*/run.json"))


def test_the_exposure_figures_equal_whole_forward_passes(hf_folder):
    summarizer, pairs = models.load(str(hf_folder)), tiny.pairs(5)
    model, tokenizer = summarizer.model, summarizer.tokenizer
    expected, batcher, given = [], tiny.batcher(summarizer), len(tokenizer.bos)
    hf = tiny.transformers.AutoModelForSeq2SeqLM.from_pretrained(hf_folder).requires_grad_(False)
    for pair in pairs:
        source, _, true, labels, _ = batcher.collate([batcher.example(*pair)], 1)
        own = true[:, : 1 + given]
        while own.size(1) < true.size(1):
            logits = hf(source, decoder_input_ids=own).logits[:, -1]
            logits[:, tokenizer.eos_id] = -torch.inf
            own = torch.cat([own, logits.argmax(-1, keepdim=True)], dim=1)
        both = {"input_ids": source.repeat(2, 1), "decoder_input_ids": torch.cat([true, own])}
        logits, outputs = hf(**both).logits, hf.model(**both).last_hidden_state
        alike = [F.cosine_similarity(*x) for x in (logits.softmax(-1), outputs)]
        expected.append(torch.stack([*(logits.argmax(-1) == labels), *alike], dim=1)[given:])

    measured = exposure.measure(model, batcher, [batcher.example(*pair) for pair in pairs], 3)
    for found, steps in zip(measured, expected, strict=True):
        assert found == pytest.approx(steps.numpy(), abs=1e-4)
        assert found[0, 2] == pytest.approx(1) and found[-1, 2] < 0.9999


def test_accuracy_counts_only_the_references_that_reach_a_step():
    rows = [np.array([[1, 1]])] * 16 + [np.array([[0, 0], [1, 0]])] * 3
    rows.append(np.array([[0, 0], [1, 1], [1, 1]]))  # too few reach its last step
    assert measures.by_step(rows) == {"true": [80, 100], "own": [80, 25]}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("table3", "invalid choice"),
        ("compare", "Name a --dataset"),
        ("compare --demo --dataset xsum", "its own data"),
        ("compare --demo --method rteafor", "one row"),
        ("compare --demo --method rdrop rteafor", "invalid choice"),
        ("compare --demo --alpha 1 x", "not a number"),
        ("compare --demo --alpha 1 2 --method teacher-forcing augmentation", "reads --alpha"),
        ("compare --demo --baseline best", "Choose from: teacher forcing; R-TeaFor"),
        ("table2 --demo --alpha 1 2", "Vary --alpha with compare"),
        ("compare --demo --step 3", "try --steps"),
        ("compare --demo --limit 1", "two test rows or more"),
        ("table2 --demo --augment random", "sets --augment itself"),
        ("table2 --demo --first-rate 1", "must then be the true one"),
        ("lengths --demo --trained .", "there is no model in"),
        ("lengths --demo --split test", "sets --split itself"),
        ("figure2 --demo --method pairwise", "sets --method itself"),
        ("figure5 --demo --beam-size 2", "sets --beam-size itself"),
        ("figure6 --demo --first-rate 0", "sets --first-rate itself"),
        ("figure4 --demo --trained x --steps 5", "Leave out --steps"),
        ("figure4 --demo --trained x --list", "Leave out --list"),
        ("compare --demo --seedz 2", "try --seed or --seeds"),
        ("compare --demo --out .", "has a report.txt already"),
        ("figure3 --demo --seeds 2", "one seed"),
        ("table2 --demo --trained x", "goes with figure3, figure4, lengths"),
        ("table2 --redraw --out absent", "without --redraw"),
        ("table2 --demo --out taken", "results of figure2"),
        ("table2 --redraw --out newer", "newer release"),
        ("table2 --demo --out taken/results.json", "Cannot write"),
    ],
)
def test_mistakes_are_named_before_any_run(experiment, tmp_path, words, message):
    (tmp_path / "report.txt").write_text("A user's notes.")
    for name, version in {"taken": 1, "newer": 2}.items():
        (tmp_path / name).mkdir()
        record = {"format_version": version, "recipe": "figure2"}
        (tmp_path / name / "results.json").write_text(json.dumps(record))
    assert message in experiment(*words.split(), fails=True).message
    assert not (tmp_path / "runs").exists()
