"""What each of the paper's experiments trains, measures and shows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations_with_replacement

from rteafor.support.flags import Flags
from rteafor.support.scores import TABLE_1

from . import webnlg
from .results import Comparison

TEACHER, RTEAFOR, MASKING, RDROP = "teacher forcing", "R-TeaFor", "masking alone", "R-Drop"
STRONG = "R-TeaFor, alpha 1"
ABLATION = {"dataset": "xsum", "model": "facebook/bart-base"}
METHOD: dict[str, Flags] = {
    TEACHER: {"method": "teacher-forcing"},
    "pairwise": {"method": "pairwise"},
    MASKING: {"method": "augmentation"},
    RTEAFOR: {},
}
HALVES = {x: METHOD[x] for x in (TEACHER, MASKING, RTEAFOR)} | {STRONG: {"alpha": 1.0}}
RIVALS: dict[str, Flags] = {
    RDROP: {"method": "pairwise", "alpha": 1.0},
    "higher dropout": {"method": "teacher-forcing", "dropout": 0.2},
    "scheduled sampling": {"method": "scheduled-sampling"},
    "pairwise": METHOD["pairwise"],
}
ALL = ["scores", "exposure", "damage", "curves"]


@dataclass(frozen=True)
class Experiment:
    about: str
    scale: Flags  # of every run. --demo replaces them
    rows: dict[str, Flags]  # each row's label, and its own flags
    measures: list[str] = field(default_factory=lambda: ["scores"])
    plots: Sequence[str] = ()  # functions of plots.py
    seeds: int | None = 1  # how many each row is trained with; None where only one makes sense
    fixed: Sequence[str] = ()  # settings that it relies on, beside those in `rows`
    comparisons: Sequence[Comparison] = ()  # the differences to report
    deciding: str = "rouge1"  # the score by which they get a verdict
    pictured: Sequence[str] = ()  # the rows that are drawn as lines, if not all
    published: dict[str, tuple[float, float, float]] = field(default_factory=dict)


def table_1() -> Experiment:
    rows: dict[str, Flags] = {}
    comparisons = []
    published = {}
    for (dataset, model, method), scores in TABLE_1.items():
        setup = f"{dataset}, {model.partition('/')[2]}"
        label = f"{setup}, {method}"
        rows[label] = {"dataset": dataset, "model": model, "method": method}
        published[label] = scores
        if method == "rteafor":
            comparisons.append((label, f"{setup}, teacher-forcing"))
    about = "BART and PEGASUS on CNN/DailyMail and XSum"
    return Experiment(about, {}, rows, comparisons=comparisons, published=published)


def betas(first: float, second: float) -> Flags:
    """A first β of 0 is the true view. It needs no flag, so other recipes share those runs."""
    return {"beta": second, "first_beta": first} if first else {"beta": second}


def halved_grid(steps: int) -> list[tuple[float, float]]:
    """The two views commute, so half of a grid is all of it."""
    return list(combinations_with_replacement([n / 5 for n in range(steps)], 2))


# The paper's ROUGE-1, -2 and -L for each pair of βs.
FIGURE_6 = {
    "0.0, 0.0": (41.42, 18.24, 33.26),
    "0.0, 0.2": (42.38, 19.05, 34.34),
    "0.0, 0.4": (42.62, 19.03, 34.66),
    "0.0, 0.6": (42.47, 18.69, 34.64),
    "0.0, 0.8": (40.87, 17.22, 33.55),
    "0.2, 0.2": (42.52, 19.07, 34.48),
    "0.2, 0.4": (42.61, 18.95, 34.64),
    "0.2, 0.6": (42.36, 18.54, 34.59),
    "0.2, 0.8": (40.74, 17.15, 33.45),
    "0.4, 0.4": (42.51, 18.79, 34.58),
    "0.4, 0.6": (42.23, 18.34, 34.53),
    "0.4, 0.8": (40.52, 16.95, 33.32),
    "0.6, 0.6": (41.78, 17.99, 34.20),
    "0.6, 0.8": (39.86, 16.37, 32.87),
    "0.8, 0.8": (39.33, 15.95, 32.41),
}
FIGURE_3 = Experiment(
    "how alike are the predictions after true and after self-generated prefixes?",
    ABLATION,
    METHOD,
    ["exposure"],
    ["figure3"],
    seeds=None,
)

# ---- Our own studies, whose reports are in results/. ---------------------------------------------

# The four below were searched with early stopping. webnlg and fair chose their weights as the loop
# does, by the ROUGE-1 of 300 to 870 greedy summaries. headlines and pretrained chose them by the
# lowest validation loss, so a run of theirs that is made again may keep those of another epoch.
STOPS_EARLY = {"early_stopping": True}

HEADLINES = Experiment(
    "does R-TeaFor help a model from scratch, and which half of it does?",
    {"dataset": "headlines"} | STOPS_EARLY,
    HALVES | RIVALS,
    ALL,
    ["differences", "figure3", "figure4", "curves"],
    seeds=5,
    comparisons=[(RTEAFOR, TEACHER), (RTEAFOR, MASKING), (MASKING, TEACHER), (STRONG, TEACHER)]
    + [(STRONG, MASKING), *((row, TEACHER) for row in RIVALS)],
    pictured=list(METHOD),
)

# The study of results/webnlg/plan.md. choices.md, beside it, shows how the longest length, the
# dropout and the length penalties were chosen on the validation split.
EPOCHS = 8, 20, 60
PENALTIES = {TEACHER: 1.0, MASKING: 1.0, RTEAFOR: 2.0, RDROP: 1.0}
ON_WEBNLG = {"weight_decay": 0.1, "dropout": 0.1, "no_repeat_ngram": 0, "precision": "fp32"}
ON_WEBNLG |= STOPS_EARLY
STUDIED = METHOD | {RDROP: RIVALS[RDROP] | {"encoder_passes": 2}}


def after(method: str, epochs: int = EPOCHS[-1]) -> str:
    return f"{method}, {epochs} epochs"


WEBNLG = Experiment(
    "when does R-TeaFor help? Training goes on until the baseline overfits",
    {"dataset": webnlg.PAIRS, "model": "tiny", "train_limit": webnlg.TRAINING_ROWS} | ON_WEBNLG,
    {
        after(x, n): STUDIED[x] | {"epochs": n, "length_penalty": PENALTIES[x]}
        for n in EPOCHS
        for x in (PENALTIES if n == EPOCHS[-1] else (TEACHER, RTEAFOR))
    },
    ["scores", "curves", "facts", "widths"],
    ["gain", "curves"],
    seeds=5,
    comparisons=[(after(RTEAFOR, n), after(TEACHER, n)) for n in EPOCHS]
    + [(after(RTEAFOR), after(x)) for x in (MASKING, RDROP)]
    + [(after(x), after(TEACHER)) for x in (MASKING, RDROP)],
    deciding="rouge2",
    pictured=list(map(after, PENALTIES)),
)

# The study of results/fair/plan.md. Its rows differ in nothing but their loss.
KL_ALONE = "the KL term alone"
FAIR = Experiment(
    "does R-TeaFor help with greedy search, and after a wrong word?",
    {"dataset": webnlg.UNSEEN, "model": "tiny", "epochs": 20, "length_penalty": 1.0, "seed": 5}
    | ON_WEBNLG,
    HALVES | {KL_ALONE: RIVALS[RDROP]},
    ["scores", "greedy", "wrong_word", "curves"],
    ["questions", "curves"],
    seeds=5,
    comparisons=[(row, TEACHER) for row in (RTEAFOR, MASKING, STRONG, KL_ALONE)]
    + [(RTEAFOR, MASKING)],
    deciding="rouge2",
)

# The study of results/samsum/plan.md. choices.md, beside it, has the pilot that found its length,
# and the grid in which each method chose its length penalty.
SAMSUM = Experiment(
    "does R-TeaFor help a pretrained model? The paper's Table 2, in small",
    {
        "dataset": "runs/samsum",
        "model": ABLATION["model"],
        "train_limit": 800,
        "epochs": 10,
        "save_every": 100,
        "max_source_len": 256,
        "max_target_len": 64,
        "seed": 1,  # 0 is the pilot's
    },
    {method: METHOD[method] | {"length_penalty": 1.5} for method in (TEACHER, RTEAFOR)},
    [*ALL, "greedy", "wrong_word"],
    ["differences", "figure3", "figure4", "curves"],
    seeds=5,
    comparisons=[(RTEAFOR, TEACHER)],
)
RECIPES = {
    "compare": Experiment(
        "does R-TeaFor help on this --dataset?",
        scale={},
        rows={},  # sweeps.py makes them from the flags
        measures=[*ALL, "wrong_word"],
        plots=["differences", "figure4", "curves"],
        seeds=3,
    ),
    "table1": table_1(),
    "table2": Experiment(
        "what should replace a token?",
        ABLATION,
        {
            TEACHER: METHOD[TEACHER],
            "pairwise": METHOD["pairwise"],
            "model-generated": {"augment": "model"},
            "random": {"augment": "random"},
            "mask": {"augment": "mask"},
        },
        comparisons=[(row, TEACHER) for row in ("pairwise", "model-generated", "random", "mask")],
        published={
            TEACHER: (41.37, 18.20, 33.13),
            "pairwise": (41.44, 18.25, 33.28),
            "model-generated": (42.42, 18.83, 34.46),
            "random": (42.64, 19.08, 34.69),
            "mask": (42.72, 19.24, 34.75),
        },
    ),
    "figure2": Experiment(
        "the share of summaries that each view augments",
        ABLATION,
        {f"{a}, {b}": {"first_rate": a, "rate": b} for a, b in halved_grid(6)},
        plots=["figure2"],
    ),
    "figure3": FIGURE_3,
    "figure4": replace(
        FIGURE_3, about="accuracy at each step, after either prefix", plots=["figure4"]
    ),
    "figure5": Experiment(
        "α and the size of the beam. The values of α are our guess",
        ABLATION,
        {f"α = {alpha}": {"alpha": alpha} for alpha in (0.01, 0.02, 0.04, 0.08, 0.16)},
        ["beams"],
        ["figure5"],
        fixed=["beam_size"],
    ),
    "figure6": Experiment(
        "each view's β",
        ABLATION,
        {f"{a}, {b}": betas(a, b) for a, b in halved_grid(5)},
        plots=["figure6"],
        fixed=["first_rate", "rate"],
        published=FIGURE_6,
    ),
    "lengths": Experiment(
        "search --min-len, --max-len and --length-penalty on the validation split",
        {"dataset": "xsum"},
        {RTEAFOR: {"split": "validation"}},
        ["lengths"],
        seeds=None,
    ),
    "samsum": SAMSUM,
    "webnlg": WEBNLG,
    "fair": FAIR,
    "headlines": HEADLINES,
    "pretrained": replace(
        HEADLINES,
        about="the same questions for bart-base",
        scale=HEADLINES.scale | {"model": ABLATION["model"], "train_limit": 2000, "epochs": 5},
        rows=HALVES,
        seeds=3,
        pictured=[],
    ),
}
