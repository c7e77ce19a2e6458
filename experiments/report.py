"""From a recipe's saved numbers, and from them alone, to its report."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from shlex import join
from statistics import fmean
from typing import cast

import numpy as np

from rteafor.extras.comparison import verdict
from rteafor.extras.intervals import Interval
from rteafor.extras.old_formats import todays_results
from rteafor.support.files import read_versioned, recover_and_list, staged
from rteafor.support.flags import spelled
from rteafor.support.messages import UserError, aligned, one_line, reading, side_by_side
from rteafor.support.scores import ROUGE_NAMES, score_cells

from . import plots
from .prefixes import LABELS, SIMILARITIES
from .recipes import RECIPES
from .results import FORMAT_VERSION, Compared, Results, Scores
from .seeds import LEVEL, MOST_FACTS, QUESTIONS


def span(low: float | None, high: float | None) -> str:
    return "too few" if low is None else f"{low:+.2f} to {high:+.2f}"


def with_span(interval: Interval) -> str:
    return f"{interval['difference']:+.2f} ({span(interval['low'], interval['high'])})"


def rouge(results: Results) -> str:
    published = results["published"]
    last_column = "the paper, on its data" if published else ""
    header = ["", "seeds", *ROUGE_NAMES.values(), "validation loss", "words", "minutes"]
    has_updates = all("updates" in row["runs"][0] for row in results["rows"].values())
    if has_updates:
        header.append("updates")
    table = [[*header, last_column]]
    for label, row in results["rows"].items():
        runs = row["runs"]
        loss = fmean(run["validation_loss"] for run in runs)
        words = fmean(run["words"] for run in runs)
        minutes = fmean(run["seconds"] for run in runs) / 60
        paper = " / ".join(f"{score:.2f}" for score in published.get(label, []))
        figures = [f"{loss:.4f}", f"{words:.1f}", f"{minutes:.1f}"]
        if has_updates:
            updates = sorted({run["updates"] for run in runs})
            figures.append(" or ".join(map(str, updates)))
        table.append([label, str(len(runs)), *score_cells(row["mean"]), *figures, paper])
        if "best_rouge1" in row["mean"]:
            best = {name: row["mean"][f"best_{name}"] for name in ROUGE_NAMES}
            table.append(["  best reference", "", *score_cells(best), *[""] * len(figures), ""])
    return f"{aligned(table)}\n\n{machines(results)}".rstrip()


def machines(results: Results) -> str:
    """A study may go on from one machine to another, and then its minutes do not compare."""
    seeds: dict[str, dict[str, list[str]]] = {}  # by machine, and then by row
    for label, row in results["rows"].items():
        for run in row["runs"]:
            machine = f"{run['hardware']}, {run.get('precision')}"
            seeds.setdefault(machine, {}).setdefault(label, []).append(str(run["seed"]))
    if len(seeds) == 1:
        return ""
    lines = ["These runs differ in hardware or precision, so their minutes do not compare."]
    for machine, rows in seeds.items():
        lines.append(f"  {machine}:")
        lines += [f"    {label}, seeds {' '.join(numbers)}" for label, numbers in rows.items()]
    return "\n".join(lines)


def differences(results: Results) -> str:
    table = [["differences, with 95% intervals", *ROUGE_NAMES.values()]]
    for entry in results["differences"].values():
        label = f"{entry['row']} minus {entry['baseline']}"
        table.append([label, *map(with_span, entry["intervals"].values())])
    return aligned(table)


def verdicts(results: Results) -> str:
    deciding = RECIPES[results["recipe"]].deciding
    entries = list(results["differences"].values())
    has_one_seed = entries[0]["seeds"] == 1
    lines = []
    for entry in entries:
        ours = entry["row"]
        theirs = entry["baseline"]
        if has_one_seed:  # then it is two models that are compared, and not two methods
            ours = f"this run of {ours}"
            theirs = f"this run of {theirs}"
        lines.append(verdict(entry["intervals"], ours, theirs, deciding, entry["seeds"]))
    if has_one_seed:
        lines.append("With one seed, an interval leaves out how much another seed would differ.")
    return "\n".join(lines)


def greedy(results: Results) -> str:
    table = [["with one beam", *ROUGE_NAMES.values()]]
    table += [[label, *score_cells(scores)] for label, scores in results["greedy"].items()]
    return aligned(table)


def questions(results: Results) -> str:
    answers = results["questions"]
    asked = QUESTIONS[: len(next(iter(answers.values())))]  # the last needs rows with a name
    table = [[f"differences, with {LEVEL:.1f}% intervals", *asked]]
    table += [[label, *map(with_span, intervals)] for label, intervals in answers.items()]
    return aligned(table)


def resumed(results: Results) -> str:
    heading = "Other code made all or part of these runs, and --resume kept them:"
    return "\n  ".join([heading, *results["resumed"]])


def samples(results: Results) -> str:
    return "\n\n".join(map(side_by_side, results["samples"]))


def by_beam(rows: dict[str, dict[str, Scores]]) -> str:
    table = [["", "beam", *ROUGE_NAMES.values()]]
    for label, sizes in rows.items():
        table += [[label, size, *score_cells(scores)] for size, scores in sizes.items()]
    return aligned(table)


def lengths(results: Results) -> str:
    parts = []
    for label, trials in results["lengths"].items():
        table = [[label, *ROUGE_NAMES.values(), "mean of 1, 2, Lsum"]]
        for trial in trials:
            flags = join(spelled(trial["flags"]))
            table.append([flags, *score_cells(trial["scores"]), f"{trial['mean']:.2f}"])
        best = join(spelled(trials[0]["flags"]))
        parts.append(f"{aligned(table)}\nBest on the validation split: {best}")
    return "\n\n".join(parts)


def with_differences(
    header: list[list[str]], rows: Mapping[str, Compared], means: Mapping[str, Sequence[float]]
) -> str:
    """Each row's means, and under them their difference from each of its baselines."""
    table = list(header)
    for label, row in rows.items():
        table.append([label, *(f"{mean:.2f}" for mean in means[label])])
        for baseline, bounds in row["against"].items():
            gaps = np.subtract(means[label], means[baseline])
            table.append([f"  minus {baseline}", *(f"{gap:+.2f}" for gap in gaps)])
            table.append(["  95% interval", *(span(*pair) for pair in bounds[: len(gaps)])])
    return aligned(table)


def exposure(results: Results) -> str:
    header = [
        ["", "% right,", "% right,", "100 × cosine,", "100 × cosine,"],
        ["", "true prefix", "own prefix", *SIMILARITIES],
    ]
    columns = 2 if "wrong_word" in results else 4  # that table says more than the cosines do
    header = [line[: 1 + columns] for line in header]
    means = {label: row["means"][:columns] for label, row in results["exposure"].items()}
    return with_differences(header, results["exposure"], means)


def wrong_word(results: Results) -> str:
    rows = results["wrong_word"]
    count = next(iter(rows.values()))["rows"]
    header = [[f"ROUGE-1 of the rest, in {count} rows", "true opening", "one wrong word", "drop"]]
    means = {label: row["means"] for label, row in rows.items()}
    drops = [f"  {label}: {means[label][-1]:.2f} ({span(*rows[label]['drop'])})" for label in rows]
    explanation = (
        "A drop is the harm that one mistake does. A worse model has less to lose, so read it\n"
        "beside the two scores. With 95% intervals:"
    )
    return "\n".join([with_differences(header, rows, means), "", explanation, *drops])


def damage(results: Results) -> str:
    header = [["% of next words right, after", *LABELS]]
    means = {label: np.mean(row["seeds"], axis=0) for label, row in results["damage"].items()}
    return with_differences(header, results["damage"], means)


def facts(results: Results) -> str:
    score = RECIPES[results["recipe"]].deciding
    entries = list(results["differences"].values())
    counts = [f"{n} or more" if int(n) == MOST_FACTS else n for n in entries[0]["by_facts"]]
    gains = [[f"{ROUGE_NAMES[score]}, by the number of facts", *counts]]
    for entry in entries:
        spans = [with_span(intervals[score]) for intervals in entry["by_facts"].values()]
        gains.append([f"{entry['row']} minus {entry['baseline']}", *spans])

    rows = results["facts"]
    of_references = next(iter(rows.values()))["references"]
    header = [["", "% of names left out"], ["the references", f"{of_references:.2f}"]]
    means = {label: row["means"] for label, row in rows.items()}
    return f"{aligned(gains)}\n\n{with_differences(header, rows, means)}"


# In the order of the report. Each is shown if the results have its key.
TABLES: dict[str, Callable[[Results], str]] = {
    "rows": rouge,
    "greedy": greedy,
    "questions": questions,
    "differences": differences,
    "resumed": resumed,
    "samples": samples,
    "wrong_word": wrong_word,
    "exposure": exposure,
    "damage": damage,
    "facts": facts,
    "beams": lambda results: by_beam(results["beams"]),
    "widths": lambda results: by_beam(results["widths"]),
    "lengths": lengths,
}


def read(name: str, folder: Path) -> Results:
    path = folder / "results.json"
    if path.name not in recover_and_list(folder):
        remedy = "Name their folder with --out, or run the recipe without --redraw."
        raise UserError(f"There are no results in {folder}. {remedy}")
    with reading(path, "Move it away, or name another --out"):
        results = todays_results(read_versioned(path, FORMAT_VERSION))
    if results.get("recipe") != name:
        problem = f"{folder} holds the results of {results.get('recipe')}"
        raise UserError(f"{problem}. Name another --out.")
    return cast(Results, results)


def check_writable(name: str, folder: Path) -> Results | None:
    """Before the runs, not after them. Returns the recipe's earlier results there, if any."""
    pictures = [f"{plot}.{kind}" for plot in RECIPES[name].plots for kind in plots.KINDS]
    ours = {"report.txt", "examples.jsonl", *pictures}
    present = recover_and_list(folder)
    earlier = read(name, folder) if "results.json" in present else None
    if earlier is None and ours & present:
        raise UserError(f"{folder} has a {min(ours & present)} already. Name another --out.")
    with staged(folder):
        if RECIPES[name].plots:
            plots.check_matplotlib()
    return earlier


def show(name: str, folder: Path) -> None:
    results = read(name, folder)
    recipe = RECIPES[name]
    remedy = "Run the recipe again, without --redraw"
    with reading(folder / "results.json", remedy), staged(folder) as stage:
        heading = [f"{name}: {recipe.about}", results["title"], one_line(results["flags"])]
        if "commit" in results:
            heading.append(f"commit {results['commit']}")
        tables = [table(results) for key, table in TABLES.items() if results.get(key)]
        if results.get("differences"):
            tables.append(verdicts(results))  # last, where it is seen
        report = "\n\n".join(["\n".join(filter(None, heading)), *tables])
        (stage / "report.txt").write_text(report + "\n", encoding="utf-8")
        for plot in recipe.plots:
            if plots.PLOTS[plot].needs in results:
                plots.save(plot, results, stage)
        numbers = recover_and_list(folder) & {"results.json", "examples.jsonl"}
        files = sorted(numbers | recover_and_list(stage))
    print(f"{report}\n\nSaved in {folder}: {', '.join(files)}")
