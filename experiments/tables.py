"""From a recipe's numbers to text."""

from statistics import fmean

import numpy as np

from . import app
from .exposure import SIMILARITIES
from .measures import ALIKE
from .runner import Numbers, spelled_out

NAMES, aligned = app.scoring.scores.NAMES, app.console.aligned


def four(found: dict[str, float]) -> list[str]:
    return [f"{found[name]:.2f}" for name in NAMES]


def rouge(numbers: Numbers) -> str:
    published = numbers["published"]
    table = [["", "seeds", *NAMES.values(), "validation loss", "words"]]
    table[0].append("the paper, on its data" if published else "")
    for label, row in numbers["rows"].items():
        loss, words = (fmean(run[k] for run in row["runs"]) for k in ("validation_loss", "words"))
        paper = " / ".join(f"{score:.2f}" for score in published.get(label, []))
        cells = *four(row["mean"]), f"{loss:.4f}", f"{words:.1f}", paper
        table.append([label, str(len(row["runs"])), *cells])
        for best in list(app.scoring.scores.labelled(label, row["mean"]).values())[1:]:
            table.append(["  best reference", "", *four(best), "", "", ""])
    return aligned(table)


def differences(numbers: Numbers) -> str:
    parts = []
    for label, row in numbers["differences"].items():
        baseline, seeds, found = row["baseline"], row["seeds"], row["intervals"]
        chance, names = f"{seeds} seeds", [label, baseline]
        if seeds == 1:  # then it is two models that are compared, and not two methods
            chance = "one seed: the interval leaves out the variation between seeds"
            names = [f"this run of {name}" for name in names]
        parts.append(
            f"{label} minus {baseline} ({chance}):\n{app.scoring.comparison.table(found)}\n"
            + app.scoring.comparison.verdict(found, *names)
        )
    return "\n\n".join(parts)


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


def exposure(numbers: Numbers) -> str:
    table = [
        ["one seed each", *["% right,"] * 2, *["100 × cosine,"] * 2, *[f"% above {ALIKE},"] * 2],
        ["", "true prefix", "own prefix", *SIMILARITIES * 2],
    ]
    for label, row in numbers["exposure"].items():
        table.append([label, *(f"{mean:.1f}" for mean in row["means"])])
        if "bounds" in row:
            cells = [f"{low:+.1f} to {high:+.1f}" for low, high in row["bounds"]]
            table.append(["  minus the first, 95%", *cells])
    return aligned(table)


def damage(numbers: Numbers) -> str:
    table = [["% of next words right, after", *numbers["conditions"]]]
    for label, row in numbers["damage"].items():
        means = np.mean(row["seeds"], axis=0)
        table.append([label, *(f"{mean:.2f}" for mean in means)])
        if "baseline" in row:
            differences = means - np.mean(numbers["damage"][row["baseline"]]["seeds"], axis=0)
            table.append([f"  minus {row['baseline']}", *(f"{x:+.2f}" for x in differences)])
            table.append(["  95% interval", *(f"{a:+.2f} to {b:+.2f}" for a, b in row["bounds"])])
    return aligned(table)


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
