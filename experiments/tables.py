"""From a recipe's numbers to text."""

from statistics import fmean

import numpy as np

from . import app
from .exposure import SIMILARITIES
from .runner import Numbers, spelled_out

NAMES, aligned = app.scoring.scores.NAMES, app.console.aligned


def four(found: dict[str, float]) -> list[str]:
    return [f"{found[name]:.2f}" for name in NAMES]


def rouge(numbers: Numbers) -> str:
    published = numbers["published"]
    table = [["", "seeds", *NAMES.values(), "validation loss", "words", "minutes"]]
    table[0].append("the paper, on its data" if published else "")
    for label, row in numbers["rows"].items():
        facts = "validation_loss", "words", "seconds"
        loss, words, seconds = (fmean(run[name] for run in row["runs"]) for name in facts)
        paper = " / ".join(f"{score:.2f}" for score in published.get(label, []))
        cells = *four(row["mean"]), f"{loss:.4f}", f"{words:.1f}", f"{seconds / 60:.1f}", paper
        table.append([label, str(len(row["runs"])), *cells])
        for best in list(app.scoring.scores.labelled(label, row["mean"]).values())[1:]:
            table.append(["  best reference", "", *four(best), "", "", "", ""])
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
        cells = ["{difference:+.2f} ({low:+.2f} to {high:+.2f})".format(**found[x]) for x in NAMES]
        table.append([" minus ".join(names), *cells])
        if entry["seeds"] == 1:  # then it is two models that are compared, and not two methods
            names = [f"this run of {name}" for name in names]
        verdicts.append(app.scoring.comparison.verdict(found, *names))
    if entry["seeds"] == 1:
        verdicts.append("With one seed, an interval leaves out how much another seed would differ.")
    return "\n".join([aligned(table), "", *verdicts])


def samples(numbers: Numbers) -> str:
    return "\n\n".join(map(app.console.side_by_side, numbers["samples"]))


def beams(numbers: Numbers) -> str:
    rows = [
        [label, size, *four(found)]
        for label, sizes in numbers["beams"].items()
        for size, found in sizes.items()
    ]
    return aligned([["", "beam", *NAMES.values()], *rows])


def lengths(numbers: Numbers) -> str:
    parts = []
    for label, tried in numbers["lengths"].items():
        rows = [[spelled_out(t["flags"]), *four(t["scores"]), f"{t['mean']:.2f}"] for t in tried]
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
            spans = [f"{low:+.2f} to {high:+.2f}" for low, high in bounds[: len(gaps)]]
            table.append(["  95% interval", *spans])
    return aligned(table)


def exposure(numbers: Numbers) -> str:
    header = [["", *["% right,"] * 2, *["100 × cosine,"] * 2]]
    header.append(["", "true prefix", "own prefix", *SIMILARITIES])
    means = {label: row["means"][:4] for label, row in numbers["exposure"].items()}
    return with_differences(header, numbers["exposure"], means)


def damage(numbers: Numbers) -> str:
    header = [["% of next words right, after", *numbers["conditions"]]]
    means = {label: np.mean(row["seeds"], axis=0) for label, row in numbers["damage"].items()}
    return with_differences(header, numbers["damage"], means)


def rates(numbers: Numbers) -> str:
    rows = numbers["rates"]
    header = ["lowest validation loss, at --lr", *next(iter(rows.values()))]
    return aligned([header, *([name, *(f"{x:.4f}" for x in rows[name].values())] for name in rows)])


def caveats(numbers: Numbers) -> str:
    return (
        "These runs were made, wholly or partly, by other code: the five files have been edited or "
        "upgraded. If the change bears on them, delete them and type the command again.\n  "
        + "\n  ".join(dict.fromkeys(numbers["caveats"]))
    )


def report(numbers: Numbers) -> list[str]:
    """A table for each measure that was taken."""
    tables = {"samples": samples, "exposure": exposure, "beams": beams, "lengths": lengths}
    tables |= {"rates": rates, "damage": damage, "rows": rouge, "differences": differences}
    tables |= {"caveats": caveats}
    return [table(numbers) for key, table in tables.items() if numbers.get(key)]
