"""Every recipe for a few steps, and the measurements behind Figures 3 and 4."""

import json
import re
import shlex
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pages
import pytest
import tiny
import torch
from filelock import FileLock

import rteafor
from experiments import measures, prefixes, sweeps
from experiments.cli import main
from experiments.recipes import RECIPES
from rteafor.extras import demo
from rteafor.support import scores
from rteafor.support.devices import Machine
from rteafor.support.flags import follows_the_paper, read_flags
from rteafor.support.scores import published_scores

ELSEWHERE = "pretrained", "webnlg"  # recipes that have tests of their own
CPU = Machine("cpu", "fp32", decode_batch=3)
BRIEF = ["--steps", 2, "--batch-size", 4, "--max-len", 8, "--limit", 4, "--precision", "fp32"]


@pytest.fixture
def experiment(command, monkeypatch):
    monkeypatch.setattr(demo, "SIZES", {"train": 20, "validation": 2, "test": 4})
    return partial(command, main=main)


def results(folder="out"):
    return json.loads(Path(folder, "results.json").read_bytes())


@pytest.mark.draws
@pytest.mark.parametrize("name", [x for x in RECIPES if x not in ELSEWHERE])
def test_every_recipe_runs_on_the_demo(experiment, monkeypatch, name):
    rows = dict(list(RECIPES[name].rows.items())[:3])  # a corner of a grid will do
    recipe = replace(RECIPES[name], rows=rows, pictured=[])
    monkeypatch.setitem(RECIPES, name, recipe)
    out = experiment(name, "--demo", *BRIEF, *["--seeds=1"] * bool(recipe.seeds), "--out=out").out
    assert "synthetic" in out and results()["format_version"] == 1
    assert len(list(Path("runs").iterdir())) == len(results()["commands"]) > 0
    pictures = {f"{plot}.{kind}" for plot in recipe.plots for kind in ("png", "pdf")}
    assert {file.name for file in Path("out").glob("*.p??")} == pictures


def listed(experiment, *words):
    lines = experiment(*words, "--list").out.splitlines()
    return [read_flags(shlex.split(line)[2:], rteafor.Recipe, rteafor.METHODS)[1] for line in lines]


@pytest.mark.parametrize(
    ("name", "runs"),
    {"table2": 5, "figure2": 21, "figure3": 4, "figure4": 4, "figure5": 5, "figure6": 15}.items(),
)
def test_the_ablations_are_bart_base_on_xsum(experiment, name, runs):
    found = listed(experiment, name)
    assert len({str(flags) for flags in found}) == len(found) == runs
    assert {(f["dataset"], f["model"]) for f in found} == {("xsum", "facebook/bart-base")}


def test_table_1_lists_the_papers_own_settings(experiment):
    runs = listed(experiment, "table1")
    assert all(map(follows_the_paper, runs))
    found = [published_scores(x["dataset"], x["model"], x["method"]) for x in runs]
    assert [tuple(row.popitem()[1].values()) for row in found] == list(scores.TABLE_1.values())


def test_finished_work_is_shared_and_never_done_again(experiment, command, monkeypatch):
    first = experiment("compare", "--demo", *BRIEF, "--seeds", 1).out
    assert first.index("ROUGE-1") < first.index("% right") < first.index("no verdict on this run")
    for work in (
        "rteafor.Trainer.fit",
        "rteafor.Summarizer.search_batches",
        "experiments.prefixes.Probe",
    ):
        monkeypatch.setattr(work, None)
    assert experiment("compare", "--dataset", "demo", *BRIEF, "--seeds", 1).out == first
    experiment("table1", "--demo", *BRIEF)
    assert "is finished" in command("--dataset", "demo", *BRIEF).err


def test_compare_gives_the_interval_that_score_does(experiment, command, train_flags):
    Path("data").mkdir()
    tiny.write_jsonl(Path("data/train.jsonl"), map(tiny.record, range(20)))
    rows = [tiny.record(20 + row // 2) | {"id": row} for row in range(64)]
    tiny.write_jsonl(Path("data/test.jsonl"), rows)
    flags = *train_flags, "--dataset", "data", "--lr", 0.02, "--min-len", 9, "--alpha", 5
    err = experiment("compare", *flags, "--seeds", 1, "--out", "out").err
    assert re.findall(r"run (\d) of (\d)", err) == [("1", "2"), ("2", "2")]
    [ours], [theirs] = (Path("runs").glob(f"*-{name}-*") for name in ("rteafor", "teacher-forcing"))
    expected = json.loads(command("score", ours, "--against", theirs, "--json").out)
    found = results()["differences"]["R-TeaFor"]["intervals"]["rouge1"]
    assert found == pytest.approx(expected["rouge1"], abs=1e-3) and found["low"] < found["high"]
    assert ["--alpha" in line for line in results()["commands"]] == [False, True]


def test_compare_takes_methods_sweeps_and_baselines(experiment):
    def planned(words):
        return [
            (flags.get("method"), flags.get("alpha"), flags.get("lr"))
            for flags in listed(experiment, *words.split(), "--demo", "--seeds", 1)
        ]

    ours = [("rteafor", alpha, None) for alpha in (0.04, 0.3, 1)]
    assert planned("compare --alpha 0.04 0.3 1") == [("teacher-forcing", None, None), *ours]
    assert planned("compare --method RTeaFor --alpha 0.04 0.3 1") == ours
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
    rows = sweeps.rows({"lr": [1.0, 2.0]}, [])
    labels = list(rows)
    assert sweeps.comparisons(rows, baselines) == [(labels[a], labels[b]) for a, b in expected]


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
    flags = "pretrained", *train_flags, "--train-limit", 8, "--seeds", 1, "--out", "out"
    first = experiment(*flags).out
    saved = b"".join(tiny.contents(Path("out/kept")).values())
    assert not any(tiny.record(row)["summary"].encode() in saved for row in range(18))
    shutil.rmtree("runs")
    assert experiment(*flags).out == first
    assert "R-TeaFor minus masking alone" in first and not Path("runs").exists()

    [kept] = Path("out/kept").glob("*-augmentation-*")
    kept.write_text(kept.read_text().replace('"precision":"fp32"', '"precision":"bf16"'))
    next(Path("out/kept").glob("*-teacher-forcing-*")).unlink()
    assert "bf16:\n    masking alone, seeds 0\n" in experiment(*flags).out
    assert len(list(Path("runs").iterdir())) == 1


def test_a_run_that_another_process_is_making_is_left_for_last(
    experiment, train_flags, monkeypatch
):
    flags = "compare", *train_flags, "--seeds", 1
    experiment(*flags)
    [folder] = Path("runs").glob("*-teacher-forcing-*")
    shutil.rmtree("runs")
    lock = FileLock(folder / ".lock").acquire().lock
    monkeypatch.setattr("experiments.lab.time", SimpleNamespace(sleep=lambda _: lock.release()))
    commands = re.findall(r"^python .*--method (\S+)", experiment(*flags).err, re.MULTILINE)
    assert commands == ["teacher-forcing", "rteafor", "teacher-forcing"]


@pytest.mark.draws
def test_curves_are_drawn_from_runs_that_are_still_going(experiment, command, train_flags):
    command(*train_flags, "--out", "whole")
    Path("going").mkdir()
    first, second, *_ = Path("whole/log.jsonl").read_text().splitlines()
    Path("going/log.jsonl").write_text(f"{first}\n{second[:20]}")
    picture = Path(experiment("curves", "whole", "going").out.strip())
    assert picture.read_bytes().startswith(b"\x89PNG")
    log = tiny.read_jsonl(Path("whole/log.jsonl"))
    assert measures.curves(Path("going"))["kl"] == [[1], [round(log[0]["kl"], 4)]]
    assert measures.curves(Path("whole"))["validation_loss"][0] == [3, 6]
    assert "has no log.jsonl" in experiment("curves", "absent", fails=True).message


def test_damaged_prefixes_have_wrong_words_at_their_rates_and_in_any_batch(hf_folder, monkeypatch):
    summarizer, seen = rteafor.load(hf_folder), []
    alone, probe = (
        prefixes.Probe(summarizer, tiny.pairs(100), 32, replace(CPU, decode_batch=n))
        for n in (1, 8)
    )
    model, examples, decode = alone.model, alone.examples, alone.model.decode
    monkeypatch.setattr(model, "decode", lambda s, x: seen.append(x[0, 0]) or decode(s, x))
    assert np.array_equal(alone.damage(), probe.damage())
    views = torch.stack([torch.cat(seen[n :: len(prefixes.CONDITIONS)]) for n in range(5)])
    is_given = torch.isin(views[0], torch.tensor([model.config.start_id, *summarizer.keep]))
    wrong = views != views[0]
    assert not wrong[:, is_given].any() and torch.equal(wrong[1:3], wrong[3:])
    shares = [share for _, share in prefixes.CONDITIONS]
    assert wrong[:, ~is_given].float().mean(1).tolist() == pytest.approx(shares, abs=0.035)
    words = {token for example in examples for token in example.target}
    control = {*summarizer.keep, summarizer.mask_id, summarizer.tokenizer.eos_id}
    assert set(views[2][wrong[2]].tolist()) <= words and not control & set(views[wrong].tolist())


def test_accuracy_after_damage_is_a_share_of_all_tokens(hf_folder):
    summarizer = rteafor.load(hf_folder)
    summarizer.model.head.bias[summarizer.tokenizer.eos_id] = 100  # right once in each summary
    probe = prefixes.Probe(summarizer, tiny.pairs(9), 32, CPU)
    share = 9 / probe.batcher.count_labels(probe.examples)
    assert probe.damage().mean(0) == pytest.approx([100 * share] * 5)


def test_lengths_are_searched_on_held_out_validation_rows_alone(experiment, train_flags, tmp_path):
    file = tiny.write_jsonl(tmp_path / "all.jsonl", [tiny.record(row) for row in range(30)])
    out = experiment("lengths", *train_flags, "--dataset", file, "--out", "out").out
    decoded = list(map(tiny.read_jsonl, Path("runs").rglob("predictions.jsonl")))
    [ids] = {tuple(row["id"] for row in rows) for rows in decoded}
    assert len(decoded) == 27 and len(ids) == 3
    records = [json.loads(path.read_bytes()) for path in Path("runs").glob("*/run.json")]
    assert {record["settings"]["split"] for record in records} == {"validation"}
    [tried] = results()["lengths"].values()
    assert tried[0]["mean"] == max(trial["mean"] for trial in tried)
    assert f"split: --min-len {tried[0]['flags']['min_len']} --max-len" in out


def test_accuracy_counts_only_the_references_that_reach_a_step(monkeypatch):
    rows = [np.array([[1, 1]])] * 16 + [np.array([[0, 0], [1, 0]])] * 3
    rows.append(np.array([[0, 0], [1, 1], [1, 1]]))  # too few reach its last step
    probe = SimpleNamespace(exposure=lambda: [np.hstack([row, row]) for row in rows])
    monkeypatch.setattr(measures, "probe", lambda _: probe)
    found = measures.exposure(None)
    assert (found["true"], found["own"]) == ([80, 100], [80, 25])
    assert found["reaching"] == [20, 4]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("table3", "invalid choice"),
        ("compare", "Name a --dataset"),
        ("compare --demo --dataset xsum", "its own data"),
        ("compare --demo --method teacher-forcing", "one row"),
        ("compare --demo --method rdrop rteafor", "Choose from"),
        ("compare --demo --alpha 1 x", "invalid float"),
        ("compare --demo --alpha 1 2 --method teacher-forcing augmentation", "reads --alpha"),
        ("compare --demo --baseline best", "Choose from: teacher forcing; R-TeaFor"),
        ("table2 --demo --alpha 1 2", "Vary --alpha with compare"),
        ("compare --demo --step 3", "try --steps"),
        ("compare --demo --limit 1", "two unseen rows or more"),
        ("table2 --demo --augment random", "sets --augment itself"),
        ("table2 --demo --first-rate 1", "must then be the true one"),
        ("lengths --demo --split test", "sets --split itself"),
        ("figure2 --demo --method pairwise", "Vary --method with compare"),
        ("figure5 --demo --beam-size 2", "sets --beam-size itself"),
        ("figure6 --demo --first-rate 0", "sets --first-rate itself"),
        ("compare --demo --seedz 2", "try --seed or --seeds"),
        ("compare --demo --out .", "has a report.txt already"),
        ("figure3 --demo --seeds 2", "one seed"),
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


@pytest.fixture
def compared(experiment, train_flags):
    """Three methods on 40 test rows."""
    Path("data").mkdir()
    rows = [{"id": f"0{x.id}", "text": x.document, "summary": x.summary} for x in tiny.news_rows()]
    for split, some in {"train": rows[:8], "validation": rows[8:10], "test": rows[10:50]}.items():
        tiny.write_jsonl(Path(f"data/{split}.jsonl"), some)
    flags = "compare", *train_flags, "--dataset=data", "--steps=3", "--lr=0.03", "--min-len=9"
    methods = "--method", "teacher-forcing", "augmentation", "rteafor"
    return lambda *more: experiment(*flags, *methods, "--alpha=5", "--out=compared", *more).out


@pytest.mark.long
def test_what_compare_gives(compared, capsys):
    report = compared("--seeds=2")
    assert "that takes three seeds or more" in report and "cosine" not in report
    report = compared()
    found = results("compared")
    assert re.search(r"minutes +updates\n.* 3\n", report)
    low, high = found["wrong_word"]["R-TeaFor"]["against"]["teacher forcing"][2]
    assert low <= high and f"{low:+.2f} to {high:+.2f}" in report and "one wrong word" in report
    for label in found["rows"]:  # the two tables that have a column "true prefix"
        in_damage = np.mean(found["damage"][label]["seeds"], axis=0)[0]
        assert found["exposure"][label]["means"][0] == pytest.approx(in_damage, abs=0.001)
        assert all(any(key.startswith(label) for key in sample) for sample in found["samples"])
    assert found["samples"]

    examples = tiny.read_jsonl(Path("compared/examples.jsonl"))
    assert len({(x["method"], x["seed"], x["id"]) for x in examples}) == len(examples) == 3 * 3 * 40
    documents = {row["id"]: row["text"] for row in tiny.read_jsonl(Path("data/test.jsonl"))}
    for line in examples[::37]:
        written = {x["id"]: x for x in tiny.read_jsonl(Path(line["run"], "predictions.jsonl"))}
        assert line["prediction"] == written[line["id"]]["prediction"]
        assert line["document"] == documents[line["id"]]
        scores = rteafor.rouge([line["prediction"]], [line["references"]])
        assert scores == pytest.approx({name: line[name] for name in scores}, abs=1e-3)

    names = {}
    exec(*pages.blocks("docs/experiments.md", "python"), names)
    out = capsys.readouterr().out
    assert "'low': " in out and "'low': None" not in out and "\\begin{tabular}" in out
    table = names["examples"].pivot_table("rouge1", index=["method", "seed"], columns="id")
    ours = rteafor.difference(table.loc["R-TeaFor"], table.loc["teacher forcing"])
    assert ours == pytest.approx(found["differences"]["R-TeaFor"]["intervals"]["rouge1"])


def test_the_forced_end_of_a_cut_summary_is_no_step(hf_folder):
    summarizer = rteafor.load(hf_folder)
    summarizer.model.head.bias[summarizer.tokenizer.eos_id] = 100  # right only where a summary ends
    probe = prefixes.Probe(summarizer, [("The mill", "The mill " * 9), ("A mill", "The")], 8, CPU)
    cut, whole = probe.exposure()
    assert len(cut) == 7 - len(summarizer.tokenizer.bos) and not cut[:, 0].any() and whole[-1, 0]


def test_the_docs_list_every_table_and_figure():
    listed = {row[0] for row in pages.table(pages.read("docs/experiments.md"), "| Recipe |")}
    assert listed == {name for name in RECIPES if re.fullmatch(r"(table|figure)\d", name)}


def test_figure_6_has_the_papers_score_for_each_cell():
    recipe = RECIPES["figure6"]
    assert recipe.published.keys() == recipe.rows.keys()
    assert max(recipe.published, key=recipe.published.get) == "0.0, 0.4"


def test_a_part_of_table_1(experiment):
    whole = listed(experiment, "table1")
    assert listed(experiment, "table1", "--dataset", "xsum") == whole[4:]
    assert listed(experiment, "table1", "--dataset=xsum", "--model", scores.BART) == whole[4:6]
    refused = experiment("table1", "--model", "facebook/bart-base", fails=True)
    assert "Set --model to facebook/bart-large or" in refused.message
