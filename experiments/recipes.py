"""What each of the paper's experiments trains, measures and shows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations_with_replacement, product

from . import app, kept, measures, plots, rteafor, study
from .plots import Plot
from .runner import Flags, Lab, Numbers, Pair

paper = app.scoring.paper
TEACHER, RTEAFOR = "teacher forcing", "R-TeaFor"
ABLATION = "--dataset xsum --model facebook/bart-base"
TWO = {TEACHER: "--method teacher-forcing", RTEAFOR: ""}
FOUR = {
    TEACHER: "--method teacher-forcing",
    "pairwise": "--method pairwise",
    "augmentation": "--method augmentation",
    RTEAFOR: "",
}
# Any method that has been added to the table in rteafor.py.
OURS = {"rteafor", "teacher-forcing", "pairwise", "augmentation", "scheduled-sampling"}
ADDED = {name: f"--method {name}" for name in rteafor.METHODS if name not in OURS}


@dataclass(frozen=True)
class Experiment:
    about: str
    scale: str  # the flags of every run. --demo replaces them
    runs: dict[str, str]  # each row's label, and its own flags
    measures: Sequence[Callable[[Lab], Numbers]]
    plots: Sequence[Plot] = ()
    seeds: int | None = 1  # how many each row is trained with; None where only one makes sense
    fixed: Sequence[str] = ()  # settings that it relies on, beside those in `runs`
    pairs: Sequence[Pair] = ()  # the differences to report
    pictured: Sequence[str] = ()  # the rows that Figures 3 and 4 show, if not all
    published: dict[str, tuple[float, float, float]] = field(default_factory=dict)
    demo_runs: dict[str, str] | None = None  # where the rows themselves name data and models
    train: Callable[[Lab, dict[str, list[Flags]]], Numbers] = Lab.train
    candidates: Callable[[Flags], list[Flags]] = lambda flags: [flags]  # what a run might become


def in_table_1(dataset: str, model: str, method: str) -> str:
    return f"{dataset}, {model.partition('/')[2]}, {method}"


def rate_pairs() -> dict[str, str]:
    pairs = combinations_with_replacement([0.0, 0.2, 0.4, 0.6, 0.8, 1.0], 2)
    return {
        f"{first}, {second}": f"--first-rate {first} --rate {second}" for first, second in pairs
    }


def beta_pairs() -> dict[str, str]:
    """A first β of 0 is the true view. Leaving its flag out lets other recipes share the run."""
    return {
        f"{first}, {second}": f"--first-beta {first} " * (first > 0) + f"--beta {second}"
        for first, second in combinations_with_replacement([0.0, 0.2, 0.4, 0.6, 0.8], 2)
    }


FIGURE_3 = Experiment(
    about="how alike are the predictions after true and after self-generated prefixes?",
    scale=ABLATION,
    runs=FOUR,
    seeds=None,
    measures=[measures.exposure],
    plots=[plots.figure3],
)
MASKING, STRONG = "masking alone", "R-TeaFor, alpha 1"
HALVES = {
    TEACHER: "--method teacher-forcing",
    MASKING: "--method augmentation",
    RTEAFOR: "",
    STRONG: "--alpha 1",
}
RIVALS = {
    "R-Drop": "--method pairwise --alpha 1",
    "higher dropout": "--method teacher-forcing --dropout 0.2",
    "scheduled sampling": "--method scheduled-sampling",
    "pairwise": "--method pairwise",
}
HEADLINES = Experiment(
    about="does R-TeaFor help a model from nothing, and which half of it does?",
    scale="--dataset headlines",
    runs=HALVES | RIVALS,
    seeds=5,
    pairs=[(RTEAFOR, TEACHER), (RTEAFOR, MASKING), (MASKING, TEACHER), (STRONG, TEACHER)]
    + [(STRONG, MASKING), *((row, TEACHER) for row in RIVALS)],
    pictured=[TEACHER, "pairwise", MASKING, RTEAFOR],
    train=kept.train,
    measures=[measures.rouge, measures.exposure, measures.damage, measures.curves],
    plots=[plots.differences, plots.figure3, plots.figure4, plots.curves],
)
RECIPES = {
    "compare": Experiment(
        about="does R-TeaFor help on this --dataset?",
        scale="",
        runs=TWO | ADDED,
        seeds=3,
        measures=[
            measures.rouge,
            measures.samples,
            measures.exposure,
            measures.damage,
            measures.curves,
        ],
        plots=[plots.differences, plots.figure4, plots.curves],
    ),
    "table1": Experiment(
        about="BART and PEGASUS on CNN/DailyMail and XSum",
        scale="",
        runs={
            in_table_1(*row): "--dataset {} --model {} --method {}".format(*row)
            for row in paper.TABLE_1
        },
        demo_runs=TWO,
        pairs=[(RTEAFOR, TEACHER)]
        + [
            (in_table_1(*pair, "rteafor"), in_table_1(*pair, "teacher-forcing"))
            for pair in product(["cnndm", "xsum"], [paper.BART, paper.PEGASUS])
        ],
        published={in_table_1(*row): scores for row, scores in paper.TABLE_1.items()},
        measures=[measures.rouge],
    ),
    "table2": Experiment(
        about="what should replace a token?",
        scale=ABLATION,
        runs={
            TEACHER: "--method teacher-forcing",
            "pairwise": "--method pairwise",
            "model-generated": "--augment model",
            "random": "--augment random",
            "mask": "--augment mask",
        },
        pairs=[(row, TEACHER) for row in ("pairwise", "model-generated", "random", "mask")],
        published={
            TEACHER: (41.37, 18.20, 33.13),
            "pairwise": (41.44, 18.25, 33.28),
            "model-generated": (42.42, 18.83, 34.46),
            "random": (42.64, 19.08, 34.69),
            "mask": (42.72, 19.24, 34.75),
        },
        measures=[measures.rouge],
    ),
    "figure2": Experiment(
        about="the share of summaries that each view augments",
        scale=ABLATION,
        runs=rate_pairs(),
        measures=[measures.rouge],
        plots=[plots.figure2],
    ),
    "figure3": FIGURE_3,
    "figure4": replace(
        FIGURE_3, about="accuracy at each step, after either prefix", plots=[plots.figure4]
    ),
    "figure5": Experiment(
        about="α and the size of the beam",
        scale=ABLATION,
        runs={f"α = {alpha}": f"--alpha {alpha}" for alpha in (0.01, 0.02, 0.04, 0.08, 0.16)},
        fixed=["beam_size"],
        measures=[measures.beams],
        plots=[plots.figure5],
    ),
    "figure6": Experiment(
        about="each view's β",
        scale=ABLATION,
        runs=beta_pairs(),
        fixed=["first_rate", "rate"],
        measures=[measures.rouge],
        plots=[plots.figure6],
    ),
    "lengths": Experiment(
        about="search --min-len, --max-len and --length-penalty on the validation split",
        scale="--dataset xsum",
        runs={RTEAFOR: "--split validation"},
        seeds=None,
        measures=[measures.lengths],
    ),
    "headlines": HEADLINES,
    "pretrained": replace(
        HEADLINES,
        about="the same questions for bart-base",
        scale="--dataset headlines --model facebook/bart-base --train-limit 2000 --epochs 5",
        runs=HALVES,
        seeds=3,
        pictured=[],
    ),
    "study": Experiment(
        about="a study on few rows, with a --dataset sampled from XSum",
        scale="--preset xsum --model facebook/bart-base --epochs 8 --batch-size 8 "
        "--max-source-len 96 --save-every 20",
        runs=TWO,
        seeds=3,
        pairs=[(RTEAFOR, TEACHER)],
        train=study.train,
        candidates=study.candidates,
        measures=[study.best_and_last, measures.curves],
        plots=[plots.study, plots.curves, plots.figure3, plots.figure4],
    ),
}
