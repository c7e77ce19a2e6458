"""The story that `make demo` tells: one wrong word leads to false facts, and masks cure that.

    python -m experiments.demo [--seed N] [--method mine.py:rising]

One tiny model is trained several ways from the same seed, on the corpus in extras/demo.py.
"""

import textwrap
import time
from copy import deepcopy
from pathlib import Path
from statistics import fmean

import rteafor
from rteafor.data import Pair
from rteafor.extras import demo
from rteafor.extras.demo import Story
from rteafor.extras.explain.page import check_page
from rteafor.extras.small_runs import DEMO_LR, OWN_PRESETS
from rteafor.support.cpu import keep_freed_memory
from rteafor.support.flags import Flags, Parser, method_named
from rteafor.support.messages import aligned, as_command, side_by_side, suppress_notices
from rteafor.support.settings import choose, pick

from . import recovery
from .recipes import MASKING, RTEAFOR, TEACHER
from .recovery import CPU, Outcome

SETTINGS: Flags = OWN_PRESETS["demo"] | {"lr": DEMO_LR} | CPU
METHODS = {
    TEACHER: rteafor.METHODS["teacher-forcing"],
    MASKING: rteafor.METHODS["augmentation"],
    RTEAFOR: rteafor.METHODS["rteafor"],
}
CONTROL = "teacher forcing, varied data"
EXCEPTIONS = 0.05  # the share of the control's training stories that break the shortcut
ABOUT = {
    TEACHER: "A tiny model that was trained on true words only. Its made-up news was built to have "
    "a shortcut: each event had its own crew, as in landslide → engineers rebuilt.",
    MASKING: "The same model and news, trained on true and on masked words.",
    RTEAFOR: "The same again, and also asked to give the same prediction with and without masks. "
    "On this simple news, the masks alone already do the work.",
}


def say(paragraph: str) -> None:
    print("\n" + textwrap.fill(paragraph, 100), flush=True)


def show(texts: dict[str, str]) -> None:
    print(side_by_side({f"  {label}": text for label, text in texts.items()}))


def show_views(untrained: rteafor.Summarizer, story: Story) -> None:
    say(
        "1. The two views. A summarizer learns each next word from the true words before it, which "
        "is called teacher forcing. But in use it must go on from its own words, mistakes "
        "included. That gap is exposure bias. So R-TeaFor shows it each summary twice: once true, "
        f"and once with each word masked with a chance of {rteafor.BETA:.0%}."
    )
    inputs = rteafor.explain(untrained, story.document, story.summary, device="cpu").tokens[1:]
    true = " ".join(token["true"] for token in inputs)
    masked = " ".join(token["masked"] for token in inputs)
    show({"document": story.document, "true view": true, "masked view": masked})
    say(
        "We built this corpus to have a shortcut. The crew and its work always follow from the "
        "event: after a landslide engineers rebuild, and after a burglary police search. So a "
        "model can guess them from its own words, though the document always states them."
    )


def train(
    untrained: rteafor.Summarizer, pairs: list[Pair], name: str, method: rteafor.Method, seed: int
) -> rteafor.Summarizer:
    """Prints the loss's two terms at each quarter of the way, as means of the last 20 updates."""
    print(f"  {name:<30}", end="", flush=True)
    summarizer = deepcopy(untrained)
    start = time.perf_counter()
    log = rteafor.finetune(summarizer, pairs, method=method, seed=seed, **SETTINGS)
    for quarter in range(1, 5):
        latest = log[: quarter * len(log) // 4][-20:]
        nll = fmean(line.get("nll", line["loss"]) for line in latest)  # a method may log no terms
        kl = fmean(line.get("kl", 0) for line in latest)
        cell = f"{nll:.2f}, {kl:.3f}" if kl else f"{nll:.2f}, -    "
        print(cell.rjust(14), end="")
    print(f"{time.perf_counter() - start:10.0f}")
    return summarizer


def print_training_header() -> None:
    updates = [quarter * SETTINGS["steps"] // 4 for quarter in range(1, 5)]
    columns = "".join(f"{update:>14}" for update in updates)
    print(f"  {'NLL, KL at update':<30}{columns}{'seconds':>10}")


def print_outcomes(outcomes: dict[str, Outcome]) -> None:
    table = [
        ["", "ROUGE-1,", "% all facts right,", "% later facts right,"],
        ["", "left alone", "left alone", "after a wrong event"],
    ]
    for name, outcome in outcomes.items():
        figures = outcome.rouge1, outcome.right_alone, outcome.right_after
        table.append([f"  {name}", *(f"{figure:.1f}" for figure in figures)])
    print(aligned(table))


def save_page(models: dict[str, rteafor.Summarizer], story: Story, path: Path) -> None:
    about = {
        name: ABOUT.get(name, f"The same model and news, trained by {name}.") for name in models
    }
    summary = demo.SUMMARY.format(opening="After a", **story.facts._asdict())
    mistakes = {story.facts.event: recovery.wrong_event(story, 0)}
    options: Flags = {"about": about, "mistakes": mistakes, "device": "cpu"}
    rteafor.explain(models, story.document, summary, **options).save(path)


def tell(methods: dict[str, rteafor.Method], seed: int) -> None:
    page = Path("runs", f"demo-story-{seed}", "page.html").resolve()
    check_page(page)
    pairs = demo.pairs("train")
    test = demo.stories("test")
    first = test[0]
    untrained = demo.untrained(pairs, seed)
    show_views(untrained, first)

    say(
        f"2. The loss is NLL + {rteafor.ALPHA} KL. The NLL (negative log-likelihood) asks both "
        "views for the right next word. The KL (Kullback-Leibler divergence) is how far their two "
        "predictions lie apart, so it asks them to agree. Teacher forcing has one view. Masking "
        "alone has both, but its KL is only logged, and is not trained on."
    )
    print_training_header()
    models = {name: train(untrained, pairs, name, method, seed) for name, method in methods.items()}
    outcomes = {name: recovery.measure(model, test) for name, model in models.items()}

    say(
        "3. One mistake. Here is the first test article again. We make each model begin with the "
        "wrong event, and let it go on. Does it take the crew from the document, or from that word?"
    )
    opening = f"After a {recovery.wrong_event(first, 0)},"
    texts = {"document": first.document, "left alone": outcomes[TEACHER].alone[0]}
    texts["we force"] = opening
    show(texts | {name: outcome.forced[0] for name, outcome in outcomes.items()})

    say(
        f"4. The same on all {len(test)} test articles. ROUGE-1, the usual score, counts the words "
        "shared with the reference when a model is left alone, so it cannot see this fault. A "
        "masked event gives nothing away, so masks teach a model to read the document."
    )
    print_outcomes(outcomes)

    say(
        f"5. The control. Teacher forcing again, but now {EXCEPTIONS:.0%} of its training stories "
        "break the shortcut, so that it has to read the document. Real text is varied too, which "
        "may be why R-TeaFor gains little there (docs/results.md)."
    )
    print_training_header()
    varied = demo.pairs("train", EXCEPTIONS)
    control = train(untrained, varied, CONTROL, METHODS[TEACHER], seed)
    print_outcomes({CONTROL: recovery.measure(control, test)})

    save_page(models, first, page)
    print(f"\nOpen this in a browser, and change a word yourself: {page}")


def main(argv: list[str] | None = None) -> None:
    parser = Parser(prog="python -m experiments.demo", description=__doc__.partition("\n")[0])
    parser.add_settings(pick(["seed"], rteafor.FLAGS))
    about = "FILE.py:FUNCTION, a method of your own to train beside the three. It may be repeated"
    parser.add_argument("--method", action="append", default=[], help=about)
    with as_command(), suppress_notices():
        keep_freed_memory()
        typed = parser.typed(argv)
        own = [method_named(name, rteafor.METHODS) for name in typed.pop("method")]
        methods = METHODS | {method.name: method.function for method in own}
        tell(methods, choose(rteafor.Recipe(), typed).seed)


if __name__ == "__main__":
    main()
