"""The story that `make demo` tells: one tiny model, trained three ways from the same seed.

    python -m experiments.demo [--seed N]

The corpus is synthetic: local news made from templates (app/files/demo.py).
"""

import textwrap
import time
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

import rteafor
from rteafor.app.console import as_command
from rteafor.app.files import demo
from rteafor.app.flags import Parser
from rteafor.app.options import DEMO_LR, OWN_PRESETS, Flags
from rteafor.data import Pair
from rteafor.support.atomic import staged
from rteafor.support.devices import Machine
from rteafor.support.messages import aligned, suppress_notices
from rteafor.support.settings import choose

from . import plots, recovery
from .prefixes import Probe
from .recipes import MASKING, METHOD, RTEAFOR, TEACHER

CPU: Flags = {"device": "cpu", "precision": "fp32", "progress": False}
SETTINGS: Flags = OWN_PRESETS["demo"] | {"lr": DEMO_LR} | CPU
FOURTH = 3  # the place of the word that the page opens on
Models = dict[str, rteafor.Summarizer]


def say(paragraph: str) -> None:
    print("\n" + textwrap.fill(paragraph, 100), flush=True)


def train(summarizer: rteafor.Summarizer, pairs: list[Pair], name: str, seed: int) -> float:
    """Prints the figures at each fifth of the way, and returns the seconds."""
    print(f"  {name:<20}", end="", flush=True)
    start = time.perf_counter()
    log = rteafor.finetune(summarizer, pairs, seed=seed, **METHOD[name], **SETTINGS)
    for fifth in range(1, 6):
        last = log[: fifth * len(log) // 5][-20:]
        nll, kl = (fmean(line[figure] for line in last) for figure in ("nll", "kl"))
        print((f"{nll:.2f}, {kl:.3f}" if kl else f"{nll:.2f}, -    ").rjust(15), end="")
    print()
    return time.perf_counter() - start


def marks(summarizer: rteafor.Summarizer, pairs: list[Pair]) -> list[str]:
    """ROUGE-1, and the percentage of next words that are right after 0, 10 and 30% wrong ones."""
    documents, references = zip(*pairs, strict=True)
    summaries = summarizer.summarize(documents, decode_batch=50, **CPU)
    right = Probe(summarizer, pairs, 32, Machine("cpu", "fp32", decode_batch=8)).damage().mean(0)
    return [f"{x:.1f}" for x in (rteafor.rouge(summaries, references)["rouge1"], *right[:3])]


def after_a_wrong_word(models: Models, test: list[Pair], folder: Path) -> None:
    found = {name: list(recovery.trials(model, test)) for name, model in models.items()}
    fourth = {x: [trial.recovers for trial in found[x] if trial.place == FOURTH] for x in found}
    rows = [["", f"recovers, in {len(test)} articles", "and with each word wrong in turn"]]
    for name in models:
        shares = fmean(fourth[name]), fmean(x.recovers for x in found[name] if x.facts)
        rows.append([f"  {name}", *(f"{share:.1%}" for share in shares)])
    print(aligned(rows))
    shown = {name: models[name] for name in (TEACHER, RTEAFOR)}
    first = next((n for n in range(len(test)) if fourth[TEACHER][n] != fourth[RTEAFOR][n]), 0)
    rteafor.explain(shown, *test[first], device="cpu").save(folder / "page.html")
    say(
        "This is one seed, on synthetic text, and docs/results.md has more. The page below shows "
        f"article {first + 1}, the first in which just one of its two models recovers, either one."
    )
    if find_spec("matplotlib"):
        curves = {name: recovery.curve(found[name]) for name in models}
        untouched = recovery.curve(list(recovery.trials(models[TEACHER], test, is_wrong=False)))
        with staged(folder) as stage, plots.drawing("recovery", stage) as figure:
            plots.recovery(figure, curves, untouched)
        print(f"\nThe facts that are right, by distance from the word: {folder / 'recovery.png'}")
    print(f"Open this in a browser, and change a word yourself: {folder.resolve() / 'page.html'}")


def tell(seed: int) -> None:
    pairs = demo.pairs("train")
    test = demo.pairs("test")
    untrained = demo.untrained(pairs, seed)
    tokens = rteafor.explain(untrained, *test[0], device="cpu").tokens
    say(
        "1. A summarizer learns each next word from the true words before it (teacher forcing), "
        "but in use it must go on from its own words, mistakes included. So R-TeaFor shows it "
        f"each summary twice: once true, and once with {rteafor.BETA:.0%} of the words masked."
    )
    print(textwrap.fill(test[0][0], 100, initial_indent="  document  ", subsequent_indent=" " * 12))
    for view in "true", "masked":
        print(f"  {view:<9}", *(token[view] for token in tokens[1:]))

    say(
        f"2. The loss is NLL + {rteafor.ALPHA} KL. The NLL (negative log-likelihood) asks both "
        "views for the right next word. The KL (Kullback-Leibler divergence) is how far their two "
        "predictions lie apart, so it asks them to agree. Teacher forcing has one view. Masking "
        "alone has both, but its KL is only logged, not trained on."
    )
    steps = (fifth * SETTINGS["steps"] // 5 for fifth in range(1, 6))
    print("  NLL, KL at update   " + "".join(f"{step:>15}" for step in steps))
    models = {name: deepcopy(untrained) for name in (TEACHER, MASKING, RTEAFOR)}
    seconds = {name: train(models[name], pairs, name, seed) for name in models}

    say(
        f"3. On {len(test)} unseen articles: ROUGE-1 (single words shared with the "
        "reference), and how often the next word is right when some of the words before it are "
        "swapped for random ones. No model was trained on such wrong words. The cost of a second "
        "view is in the last column; writing a summary costs the same."
    )
    header = ["", "ROUGE-1", "% right: true prefix", "10% wrong", "30% wrong", "seconds to train"]
    rows = [[f"  {name}", *marks(models[name], test), f"{seconds[name]:.0f}"] for name in models]
    print(aligned([header, *rows]))

    say(
        "4. Now each summary's fourth word is swapped for a wrong one from its article, and each "
        "model writes on freely. It recovers if it gets all the later facts right."
    )
    after_a_wrong_word(models, test, Path("runs", f"demo-story-{seed}"))


def main(argv: list[str] | None = None) -> None:
    parser = Parser(prog="python -m experiments.demo", description=__doc__.partition("\n")[0])
    parser.add_settings(["seed"])
    with as_command(), suppress_notices():
        tell(choose(rteafor.Recipe(), parser.typed(argv)).seed)


if __name__ == "__main__":
    main()
