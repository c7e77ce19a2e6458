"""A recipe's folder: its numbers, and the report and plots that are made from them alone."""

import json
from pathlib import Path

from . import app, plots, tables
from .recipes import RECIPES
from .runner import Numbers

FORMAT_VERSION = 1  # of results.json and scores.jsonl
# The damaged prefixes of numbers that were saved without their labels.
UNLABELLED = ["true prefix", "10% random", "30% random", "10% own", "30% own"]


def upgraded(numbers: Numbers) -> Numbers:
    """Numbers that were saved when a row had one baseline at most, in today's form."""
    for label, entry in numbers.get("differences", {}).items():
        entry.setdefault("row", label)
    for rows in numbers.get("damage", {}), numbers.get("exposure", {}):
        for row in rows.values():
            baseline = row.get("baseline", next(iter(rows)))
            row.setdefault("against", {baseline: row["bounds"]} if "bounds" in row else {})
    return {"conditions": UNLABELLED, "pictured": []} | numbers


class Results:
    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.recipe, self.folder = name, RECIPES[name], folder.expanduser()
        self.numbers = self.folder / "results.json"
        names = [plot.__name__ for plot in self.recipe.plots]
        self.drawn = ["report.txt", *(f"{name}.{kind}" for name in names for kind in plots.KINDS)]

    def read(self) -> Numbers:
        if not self.numbers.exists():
            raise app.console.UserError(
                f"There is no {self.numbers}. Run the recipe without --redraw."
            )
        with app.storage.reading(self.numbers, remedy="Move it away, or name another --out"):
            numbers = json.loads(self.numbers.read_bytes())
            app.storage.check_version(numbers, self.numbers, FORMAT_VERSION)
            if (other := numbers["recipe"]) != self.name:
                raise app.console.UserError(
                    f"{self.folder} holds the results of {other}. Name another --out."
                )
            return upgraded(numbers)

    def check_writable(self) -> None:
        """Before the runs, not after them. Only this recipe's own files may be replaced."""
        if self.numbers.exists():
            self.read()
        elif taken := [f for f in (*self.drawn, "scores.jsonl") if (self.folder / f).exists()]:
            raise app.console.UserError(
                f"{self.folder} has a {taken[0]} already. Name another --out."
            )
        with app.storage.staged(self.folder):
            pass

    def save(self, numbers: Numbers) -> None:
        numbers = {"format_version": FORMAT_VERSION, "recipe": self.name, **numbers}
        with app.storage.staged(self.folder) as stage:
            if articles := numbers.pop("articles", None):
                lines = [json.dumps(line, separators=(",", ":")) + "\n" for line in articles]
                (stage / "scores.jsonl").write_text("".join(lines))
            (stage / self.numbers.name).write_text(json.dumps(numbers, indent=1) + "\n")

    def show(self) -> None:
        numbers = self.read()
        with app.storage.reading(self.numbers, remedy="Run the recipe again, without --redraw"):
            lines = (
                f"{self.name}: {self.recipe.about}",
                numbers["title"],
                app.console.one_line(numbers["flags"]),
            )
            report = "\n\n".join(["\n".join(filter(None, lines)), *tables.report(numbers)])
        drawn = [plot for plot in self.recipe.plots if plots.NEEDS[plot] in numbers]
        with app.storage.staged(self.folder) as stage:
            (stage / "report.txt").write_text(report + "\n", encoding="utf-8")
            for plot in drawn:
                plots.save(plot, numbers, stage)
            files = [self.numbers.name, *sorted(file.name for file in stage.iterdir())]
        print(f"{report}\n\nSaved in {self.folder}: {', '.join(files)}")
