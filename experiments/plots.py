"""From a recipe's numbers to the paper's figures."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypedDict, TypeVar

import numpy as np

from rteafor.support.messages import UserError
from rteafor.support.scores import ROUGE_NAMES

from .measures import CURVES, EDGES
from .prefixes import LABELS
from .recipes import EPOCHS, MASKING, RDROP, RTEAFOR, TEACHER, WEBNLG, after
from .results import Results
from .seeds import LEVEL

if TYPE_CHECKING:  # matplotlib is imported only to draw
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

ALIKE = 0.75  # the similarity above which the paper counts two predictions as consistent
KINDS: dict[str, dict[str, None]] = {"png": {}, "pdf": {"CreationDate": None}}  # and their metadata
SCORES = ["rouge1", "rouge2", "rougeL"]
# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE = "#0072B2"
COLOURS = {
    TEACHER: "#000000",
    MASKING: "#009E73",
    RTEAFOR: "#D55E00",
    RDROP: BLUE,
    "pairwise": "#56B4E9",
}
SPARE = ["#E69F00", "#CC79A7", "#999999", "#882255", "#332288"]

Row = TypeVar("Row")


class Style(TypedDict):
    label: str
    color: str
    linestyle: str


def check_matplotlib() -> None:
    if not find_spec("matplotlib"):
        raise UserError("This draws with matplotlib. Run: pip install matplotlib")


@contextmanager
def drawing(name: str, folder: Path) -> "Iterator[Figure]":
    """A figure to draw on, which is then saved in each of KINDS."""
    check_matplotlib()
    import matplotlib.figure

    with matplotlib.rc_context():
        matplotlib.rc("axes.spines", top=False, right=False)
        matplotlib.rc("legend", frameon=False)
        matplotlib.rc("pdf", fonttype=42)
        matplotlib.rc("text", parse_math=False)  # a $ in a name stays a $
        figure = matplotlib.figure.Figure(figsize=(10, 3.9), layout="constrained")
        yield figure
        for kind, metadata in KINDS.items():
            figure.savefig(folder / f"{name}.{kind}", dpi=120, metadata=metadata)


def save(plot: str, results: Results, folder: Path) -> None:
    with drawing(plot, folder) as figure:
        figure.suptitle(results["title"])
        PLOTS[plot].draw(figure, results)


def styled(rows: Mapping[str, Row]) -> Iterator[tuple[Row, Style]]:
    """A method has one colour everywhere. Dashes keep a curve in sight under another."""
    spare = cycle(SPARE)
    dashes = cycle(["-", "--", "-.", ":"])
    for label, row in rows.items():
        method = label.partition(",")[0]
        colour = COLOURS.get(method) or next(spare)
        yield row, Style(label=label, color=colour, linestyle=next(dashes))


def legend_below(figure: "Figure") -> None:
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)


def pictured(results: Results, rows: Mapping[str, Row]) -> dict[str, Row]:
    return {label: rows[label] for label in results.get("pictured") or rows}


def triangles(figure: "Figure", results: Results, what: str) -> None:
    """The two views commute, so half of each grid is all of it."""
    cells = {tuple(label.split(", ")): row["mean"] for label, row in results["rows"].items()}
    values = sorted({value for pair in cells for value in pair})
    for axes, name in zip(figure.subplots(1, 3), SCORES, strict=True):
        grid = np.full((len(values), len(values)), np.nan)
        for (first, second), scores in cells.items():
            grid[values.index(second), values.index(first)] = scores[name]
        image = axes.imshow(grid, origin="lower", cmap="Blues")
        for y, x in np.argwhere(~np.isnan(grid)):
            colour = "white" if image.norm(grid[y, x]) > 0.6 else "black"
            axes.text(x, y, f"{grid[y, x]:.2f}", ha="center", va="center", color=colour, size=8)
        axes.set_xticks(range(len(values)), values)
        axes.set_yticks(range(len(values)), values)
        axes.set(
            title=ROUGE_NAMES[name], xlabel=f"first view's {what}", ylabel=f"second view's {what}"
        )


def figure2(figure: "Figure", results: Results) -> None:
    triangles(figure, results, "augmentation rate")


def figure3(figure: "Figure", results: Results) -> None:
    rows = pictured(results, results["exposure"])
    left, right = figure.subplots(1, 2)
    histograms(left, {label: row["distributions"] for label, row in rows.items()})
    left.set(title="Next-token distributions", ylabel="% of tokens (log scale)", yscale="log")
    left.yaxis.set_major_formatter("{x:g}")
    left.yaxis.set_minor_formatter("")
    histograms(right, {label: row["outputs"] for label, row in rows.items()})
    right.set(title="Decoder outputs", ylabel="% of tokens", ylim=(0, None))
    legend_below(figure)


def histograms(axes: "Axes", rows: dict[str, list[float]]) -> None:
    lowest = min(np.flatnonzero(counts)[0] for counts in rows.values())  # the first bin in use
    for counts, style in styled(rows):
        shares = 100 * np.array(counts) / sum(counts)
        axes.stairs(shares[lowest:], EDGES[lowest:], baseline=None, linewidth=1.5, **style)
    axes.axvline(ALIKE, color="#bbbbbb", linestyle=":")
    axes.set(xlabel="cosine, true against own prefix")


def figure4(figure: "Figure", results: Results) -> None:
    left, right = figure.subplots(1, 2, sharey=True)
    rows = pictured(results, results["exposure"])
    for row, style in styled(rows):
        steps = range(1, len(row["true"]) + 1)
        left.plot(steps, row["true"], **style)
        right.plot(steps, row["own"], **style)
    left.set(title="After the true prefix", ylabel="next token right (%)", ylim=(0, None))
    right.set(title="After the model's own prefix")
    for axes in left, right:
        axes.set(xlabel="decoding step")
        axes.locator_params("x", integer=True)
        axes.grid(axis="y", color="#eeeeee")
    first = next(iter(rows.values()))
    if reaching := first.get("reaching"):  # it is the same for all models of one vocabulary
        counts = right.twinx()
        counts.bar(range(1, len(reaching) + 1), reaching, color="#999999", alpha=0.2, width=0.9)
        counts.set(ylabel="rows that reach the step (bars)")
    legend_below(figure)


def figure5(figure: "Figure", results: Results) -> None:
    for axes, name in zip(figure.subplots(1, 3), SCORES, strict=True):
        for row, style in styled(results["beams"]):
            sizes = list(map(int, row))
            axes.plot(sizes, [scores[name] for scores in row.values()], marker=".", **style)
            axes.set(title=ROUGE_NAMES[name], xlabel="beam size", xticks=sizes)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")


def figure6(figure: "Figure", results: Results) -> None:
    triangles(figure, results, "β")


def curves(figure: "Figure", results: Results) -> None:
    for axes, (name, title) in zip(figure.subplots(1, 3), CURVES.items(), strict=True):
        for row, style in styled(pictured(results, results["curves"])):
            steps, values = row[name]
            axes.plot(steps, values, marker="." if len(steps) < 30 else None, **style)
        axes.set(title=title, xlabel="update")
    legend_below(figure)


def differences(figure: "Figure", results: Results) -> None:
    """Each comparison's difference with its interval, so that 0 is no effect."""
    left, right = figure.subplots(1, 2, sharey=True)
    entries = list(results["differences"].values())
    for place, entry in enumerate(entries):
        rouge = entry["intervals"]["rouge1"]
        dot_and_bar(left, place, rouge["difference"], [rouge["low"], rouge["high"]])

        # The last column is that of the worst damage.
        ours = results["damage"][entry["row"]]
        theirs = results["damage"][entry["baseline"]]
        gap = np.mean(ours["seeds"], axis=0)[-1] - np.mean(theirs["seeds"], axis=0)[-1]
        dot_and_bar(right, place, gap, ours["against"][entry["baseline"]][-1])

    labels = [f"{entry['row']} minus {entry['baseline']}" for entry in entries]
    left.set_yticks(range(len(entries)), labels)
    left.set(title="ROUGE-1", ylim=(len(entries) - 0.5, -0.5))
    right.set(title=f"% of next words right,\nafter a prefix that is {LABELS[-1]}")
    for axes in left, right:
        axes.axvline(0, color="#888888", linewidth=1)
    figure.supxlabel("difference in points, with its 95% interval", size="medium")


def dot_and_bar(axes: "Axes", place: int, mean: float, bounds: Iterable[float | None]) -> None:
    axes.plot(np.array(bounds, dtype=float), [place, place], color=BLUE, linewidth=2)
    axes.plot(mean, place, "o", color=BLUE)


def gain(figure: "Figure", results: Results) -> None:
    """R-TeaFor minus teacher forcing, against the length of training."""
    figure.set_size_inches(7, 4)
    figure.suptitle("R-TeaFor minus teacher forcing on WebNLG, with 95% intervals")
    axes = figure.subplots()
    colour = COLOURS[RTEAFOR]
    score = WEBNLG.deciding
    gains = [results["differences"][after(RTEAFOR, n)]["intervals"][score] for n in EPOCHS]
    axes.axhline(0, color=COLOURS[TEACHER], linewidth=1)
    axes.plot(EPOCHS, [one["difference"] for one in gains], "o-", color=colour)
    for epochs, one in zip(EPOCHS, gains, strict=True):
        bounds = np.array([one["low"], one["high"]], dtype=float)
        axes.plot([epochs, epochs], bounds, color=colour, linewidth=2)
    axes.set(xlabel="epochs of training", xticks=EPOCHS, ylabel=f"gain in {ROUGE_NAMES[score]}")


def questions(figure: "Figure", results: Results) -> None:
    """Each method minus teacher forcing, in a panel for each of the fair study's questions."""
    titles = [
        "Gain with greedy search\n(ROUGE-2, right is better)",
        "That gain minus the gain\nwith beams (ROUGE-2)",
        "Drop after a wrong word\n(ROUGE-1, left is better)",
    ]
    labels = [label for label in results["rows"] if label != TEACHER]
    figure.set_size_inches(10, 3.2)
    figure.suptitle(f"{results['title']}: each method minus teacher forcing")
    figure.supxlabel(f"difference in points, with its {LEVEL:.1f}% interval", size="medium")
    panels = figure.subplots(1, len(titles), sharey=True)
    for place, label in enumerate(labels):
        answers = results["questions"][f"{label} minus {TEACHER}"]
        for axes, one in zip(panels, answers, strict=False):  # the last needs rows with a name
            dot_and_bar(axes, place, one["difference"], [one["low"], one["high"]])
    for axes, title in zip(panels, titles, strict=True):
        axes.axvline(0, color="#888888", linewidth=1)
        axes.set(title=title, ylim=(len(labels) - 0.5, -0.5))
        axes.set_yticks(range(len(labels)), labels)


class Plot(NamedTuple):
    draw: "Callable[[Figure, Results], None]"
    needs: str  # a key of the results


PLOTS = {
    "figure2": Plot(figure2, "rows"),
    "figure3": Plot(figure3, "exposure"),
    "figure4": Plot(figure4, "exposure"),
    "figure5": Plot(figure5, "beams"),
    "figure6": Plot(figure6, "rows"),
    "curves": Plot(curves, "curves"),
    "differences": Plot(differences, "damage"),
    "questions": Plot(questions, "questions"),
    "gain": Plot(gain, "differences"),
}
