"""From a recipe's saved numbers, and from them alone, to its report."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from shlex import join
from statistics import fmean

import numpy as np

from rteafor.app.console import side_by_side
from rteafor.app.options import spelled
from rteafor.app.scoring.comparison import verdict
from rteafor.app.scoring.tables import NAMES, cells, labelled
from rteafor.support.atomic import contents, staged
from rteafor.support.messages import UserError, aligned, one_line, reading

from . import lab, plots
from .measures import MOST_FACTS, Numbers
from .prefixes import LABELS, SIMILARITIES
from .recipes import RECIPES


def span(low: float | None, high: float | None) -> str:
    return "too few" if low is None else f"{low:+.2f} to {high:+.2f}"


def with_span(found: Numbers) -> str:
    return f"{found['difference']:+.2f} ({span(found['low'], found['high'])})"


def rouge(numbers: Numbers) -> str:
    published = numbers["published"]
    table = [["", "seeds", *NAMES.values(), "validation loss", "words", "minutes"]]
    table[0].append("the paper, on its data" if published else "")
    for label, row in numbers["rows"].items():
        facts = "validation_loss", "words", "seconds"
        loss, words, seconds = (fmean(run[name] for run in row["runs"]) for name in facts)
        paper = " / ".join(f"{score:.2f}" for score in published.get(label, []))
        figures = *cells(row["mean"]), f"{loss:.4f}", f"{words:.1f}", f"{seconds / 60:.1f}", paper
        table.append([label, str(len(row["runs"])), *figures])
        for best in list(labelled(label, row["mean"]).values())[1:]:
            table.append(["  best reference", "", *cells(best), "", "", "", ""])
    return f"{aligned(table)}\n\n{machines(numbers)}".rstrip()


def machines(numbers: Numbers) -> str:
    """A study may go on from one machine to another, and then its minutes do not compare."""
    seeds = dict[str, dict[str, list[str]]]()
    for label, row in numbers["rows"].items():
        for run in row["runs"]:
            machine = f"{run['hardware']}, {run.get('precision')}"
            seeds.setdefault(machine, {}).setdefault(label, []).append(str(run["seed"]))
    lines = ["These runs differ in hardware or precision, so their minutes do not compare."]
    for machine, rows in seeds.items():
        lines += [f"  {machine}:", *(f"    {x}, seeds {' '.join(rows[x])}" for x in rows)]
    return "\n".join(lines) if len(seeds) > 1 else ""


def differences(numbers: Numbers) -> str:
    table, verdicts = [["differences, with 95% intervals", *NAMES.values()]], []
    for entry in numbers["differences"].values():
        names, found = [entry["row"], entry["baseline"]], entry["intervals"]
        table.append([" minus ".join(names), *map(with_span, found.values())])
        if entry["seeds"] == 1:  # then it is two models that are compared, and not two methods
            names = [f"this run of {name}" for name in names]
        verdicts.append(verdict(found, names[0], names[1], RECIPES[numbers["recipe"]].deciding))
    if entry["seeds"] == 1:
        verdicts.append("With one seed, an interval leaves out how much another seed would differ.")
    return "\n".join([aligned(table), "", *verdicts])


def beams(numbers: Numbers, kind: str) -> str:
    rows = [
        [label, size, *cells(found)]
        for label, sizes in numbers[kind].items()
        for size, found in sizes.items()
    ]
    return aligned([["", "beam", *NAMES.values()], *rows])


def lengths(numbers: Numbers) -> str:
    parts = []
    for label, tried in numbers["lengths"].items():
        rows = [[join(spelled(t["flags"])), *cells(t["scores"]), f"{t['mean']:.2f}"] for t in tried]
        table = aligned([[label, *NAMES.values(), "mean of 1, 2, Lsum"], *rows])
        parts.append(f"{table}\nBest on the validation split: {rows[0][0]}")
    return "\n\n".join(parts)


def with_differences(table: list[list[str]], rows: Numbers, means: Numbers) -> str:
    """Under its header, each row's means, and their difference from each of its baselines."""
    for label, row in rows.items():
        table.append([label, *(f"{mean:.2f}" for mean in means[label])])
        for other, bounds in row["against"].items():
            gaps = np.subtract(means[label], means[other])
            table.append([f"  minus {other}", *(f"{gap:+.2f}" for gap in gaps)])
            table.append(["  95% interval", *(span(*x) for x in bounds[: len(gaps)])])
    return aligned(table)


def exposure(numbers: Numbers) -> str:
    header = [["", *["% right,"] * 2, *["100 × cosine,"] * 2]]
    header.append(["", "true prefix", "own prefix", *SIMILARITIES])
    means = {label: row["means"][:4] for label, row in numbers["exposure"].items()}
    return with_differences(header, numbers["exposure"], means)


def damage(numbers: Numbers) -> str:
    header = [["% of next words right, after", *LABELS]]
    means = {label: np.mean(row["seeds"], axis=0) for label, row in numbers["damage"].items()}
    return with_differences(header, numbers["damage"], means)


def facts(numbers: Numbers) -> str:
    score, entries = RECIPES[numbers["recipe"]].deciding, list(numbers["differences"].values())
    counts = [n + " or more" * (int(n) == MOST_FACTS) for n in entries[0]["by_facts"]]
    gains = [[f"{NAMES[score]}, by the number of facts", *counts]]
    for x in entries:
        gaps = [with_span(found[score]) for found in x["by_facts"].values()]
        gains.append([f"{x['row']} minus {x['baseline']}", *gaps])
    rows = numbers["facts"]
    usual = next(iter(rows.values()))["references"]
    names = [["", "% of names left out"], ["the references", f"{usual:.2f}"]]
    means = {label: row["means"] for label, row in rows.items()}
    return f"{aligned(gains)}\n\n{with_differences(names, rows, means)}"


# In the order of the report. Each is shown if its measure was taken.
TABLES: dict[str, Callable[[Numbers], str]] = {
    "rows": rouge,
    "differences": differences,
    "resumed": lambda x: "\n  ".join(["Other code began these runs:", *x["resumed"]]),
    "samples": lambda x: "\n\n".join(map(side_by_side, x["samples"])),
    "exposure": exposure,
    "damage": damage,
    "facts": facts,
    "beams": partial(beams, kind="beams"),
    "widths": partial(beams, kind="widths"),
    "lengths": lengths,
}


def read(name: str, folder: Path) -> Numbers:
    if "results.json" not in contents(folder):
        raise UserError(f"There is no {folder / 'results.json'}. Run the recipe without --redraw.")
    numbers = lab.read(folder / "results.json", "Move it away, or name another --out")
    if (other := numbers.get("recipe")) != name:
        raise UserError(f"{folder} holds the results of {other}. Name another --out.")
    return numbers


def check_writable(name: str, folder: Path) -> None:
    """Before the runs, not after them. Only this recipe's own files may be replaced."""
    ours = {"report.txt", *(f"{x}.{kind}" for x in RECIPES[name].plots for kind in plots.KINDS)}
    if "results.json" in (there := contents(folder)):
        read(name, folder)
    elif taken := ours & there:
        raise UserError(f"{folder} has a {min(taken)} already. Name another --out.")
    with staged(folder):
        if RECIPES[name].plots:
            plots.check_matplotlib()


def show(name: str, folder: Path) -> None:
    numbers, recipe = read(name, folder), RECIPES[name]
    remedy = "Run the recipe again, without --redraw"
    with reading(folder / "results.json", remedy), staged(folder) as stage:
        lines = f"{name}: {recipe.about}", numbers["title"], one_line(numbers["flags"])
        tables = [table(numbers) for key, table in TABLES.items() if numbers.get(key)]
        report = "\n\n".join(["\n".join(filter(None, lines)), *tables])
        (stage / "report.txt").write_text(report + "\n", encoding="utf-8")
        for plot in recipe.plots:
            plots.save(plot, numbers, stage)
        files = ["results.json", *sorted(contents(stage))]
    print(f"{report}\n\nSaved in {folder}: {', '.join(files)}")
