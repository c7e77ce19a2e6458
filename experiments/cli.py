"""python -m experiments RECIPE: plan the runs, make them, save the numbers, and show them."""

import argparse
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from . import app, curves, plots, sweeps
from .recipes import RECIPES, Experiment
from .results import Results
from .runner import Flags, Lab, Numbers, command_line, spelled_out
from .sweeps import parsed

CURVES = "draw the NLL, the KL and the validation loss of runs"


def parser() -> app.flags.Parser:
    recipes = "\n".join(f"  {name:<12}{recipe.about}" for name, recipe in RECIPES.items())
    recipes += f"\n\n  curves RUN...  {CURVES}"
    parser = app.flags.Parser(
        prog="python -m experiments",
        usage="%(prog)s RECIPE [--demo] [any flags of train, for every run]",
        description=f"The paper's experiments. Finished runs are not made again.\n\n{recipes}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        conflict_handler="resolve",
    )
    add = parser.add_argument
    add("recipe", choices=RECIPES, type=str.lower, metavar="RECIPE")
    add("--demo", action="store_true", help="on the synthetic demo, not at the paper's scale")
    add("--seeds", type=app.flags.number(1, 100), help="runs of each row, counting up from --seed")
    add(
        "--trained",
        nargs="+",
        type=app.flags.model_name,
        metavar="M",
        help="measure these; train none",
    )
    add("--list", action="store_true", help="only print the training commands")
    add("--redraw", action="store_true", help="only draw again from the saved numbers")
    app.flags.add_settings(parser, "train")
    about = "for compare, the methods. Any setting may have several values too: --alpha 0.04 1"
    add("--method", "--methods", nargs="+", default=argparse.SUPPRESS, help=about)
    about = "for compare, a method or a row to subtract (default: teacher forcing, else the first)"
    add("--baseline", action="append", metavar="ROW", help=f"{about}. It may be repeated")
    add("--out", help="the folder for the numbers and plots (default: one under runs/)")
    return parser


def with_rows(recipe: Experiment, typed: Flags) -> Experiment:
    """compare has the rows that were typed. The other recipes have their own."""
    swept, baselines = dict(typed["sweeps"]), typed["baseline"] or []
    if typed["recipe"] != "compare":
        if name := next(iter(swept), "baseline" if baselines else None):
            problem = "sets --method itself" if name == "method" else "has its own rows"
            flag = app.console.spelled(name)
            raise app.console.UserError(f"This recipe {problem}. Vary {flag} with compare.")
        return recipe
    usual = [(app.settings.DEFAULTS | parsed(words))["method"] for words in recipe.runs.values()]
    methods = [parsed(f"--method {name}")["method"] for name in swept.pop("method", usual)]
    known = {sweeps.plain(name): name for name in app.core.rteafor.METHODS}
    named = [known[name] for name in map(sweeps.plain, baselines) if name in known]
    runs = sweeps.rows([name for name in named if name not in methods] + methods, swept)
    if idle := [name for name in swept if all(name in sweeps.unread(x) for x in methods + named)]:
        flag = app.console.spelled(idle[0])
        raise app.console.UserError(f"None of these methods reads {flag}. Leave it out.")
    if len(runs) < 2:
        raise app.console.UserError("That is one row. Name two methods, or two values of a flag.")
    first = "teacher-forcing" if "teacher-forcing" in methods else methods[0]
    return replace(recipe, runs=runs, pairs=sweeps.pairs(runs, baselines or [first]))


def rows_of(recipe: Experiment, flags: Flags) -> dict[str, Flags]:
    on_demo = flags.get("dataset") == "demo"
    runs = recipe.demo_runs if on_demo and recipe.demo_runs else recipe.runs
    return {label: parsed(words) for label, words in runs.items()}


def common_flags(recipe: Experiment, typed: Flags) -> Flags:
    """The flags that all the recipe's runs share."""
    flags = {key: typed[key] for key in app.settings.NAMES["train"] if key in typed}
    del flags["out"]
    if typed["demo"] and flags.setdefault("dataset", "demo") != "demo":
        raise app.console.UserError(
            "--demo brings its own data. Leave out either --demo or --dataset."
        )
    own = {"method", *recipe.fixed}.union(*rows_of(recipe, flags).values())
    if clash := [name for name in flags if name in own]:
        raise app.console.UserError(
            f"This recipe sets {app.console.spelled(clash[0])} itself. Leave that flag out."
        )
    usable = {*app.settings.NAMES["evaluate"], "max_target_len"} - {"model"}
    if typed["trained"] and (unused := [name for name in flags if name not in usable]):
        raise app.console.UserError(
            f"With --trained nothing is trained. Leave out {app.console.spelled(unused[0])}."
        )

    flags = parsed("--dataset demo" if flags.get("dataset") == "demo" else recipe.scale) | flags
    if typed["trained"]:
        flags.pop("model", None)
    if "steps" in flags:
        flags.pop("epochs", None)
    return flags


def plan(recipe: Experiment, common: Flags, seeds: int) -> dict[str, list[Flags]]:
    """For each row, the flags of each seed's run."""
    planned, first = {}, (app.settings.DEFAULTS | common)["seed"]
    for label, row in rows_of(recipe, common).items():
        flags = common | row
        if "dataset" not in flags:
            raise app.console.UserError(
                "This recipe needs data. Name a --dataset, or try it with --demo."
            )
        for name in sweeps.unread((app.settings.DEFAULTS | flags)["method"]):
            flags.pop(name, None)  # so that, say, another --alpha finds the baseline's old runs
        app.settings.variant_of(flags)  # refuses views that clash
        planned[label] = [flags | {"seed": first + offset} for offset in range(seeds)]
    return planned


def check(recipe: Experiment, typed: Flags) -> None:
    if app.machine.processes.WORLD_SIZE > 1:
        raise app.console.UserError(
            "A recipe is one process. Give torchrun the commands that --list prints."
        )
    if recipe.seeds is None and typed["seeds"]:
        raise app.console.UserError(
            "This recipe looks at one seed. Leave out --seeds; --seed chooses which."
        )
    if recipe.seeds is not None and typed["trained"]:
        able = ", ".join(name for name, other in RECIPES.items() if other.seeds is None)
        raise app.console.UserError(
            f"This recipe trains its own models. --trained goes with {able}."
        )
    if typed["trained"] and typed["list"]:
        raise app.console.UserError("With --trained nothing is trained. Leave out --list.")
    if recipe.plots and not typed["list"]:
        check_matplotlib()


def check_matplotlib() -> None:
    if not find_spec("matplotlib"):
        raise app.console.UserError("This draws with matplotlib. Run: pip install matplotlib")


def title(common: Flags, trained: list[str]) -> str:
    dataset = common.get("dataset", "the paper's data")
    if dataset == "demo":
        return "The demo: synthetic text, which says nothing about real summaries"
    model = "" if trained or "dataset" not in common else app.settings.options_of(common).model
    return app.console.one_line(" on ".join(Path(name).name for name in (model, dataset) if name))


def folder_for(name: str, common: Flags, *more: object) -> Path:
    chosen = sorted(item for item in common.items() if item[0] not in app.settings.MACHINE)
    return app.storage.hashed_folder(name, [chosen, *more])


def experiment(typed: Flags) -> None:
    name, trained = typed["recipe"], typed["trained"] or []
    recipe = with_rows(RECIPES[name], typed)
    check(recipe, typed)
    common, seeds = common_flags(recipe, typed), typed["seeds"] or recipe.seeds or 1
    chosen = [x for x in (typed["sweeps"], typed["baseline"]) if x]
    results = Results(name, Path(typed["out"] or folder_for(name, common, seeds, trained, *chosen)))
    if typed["redraw"]:
        return results.show()
    planned = {} if trained else plan(recipe, common, seeds)
    if typed["list"]:
        runs = [
            run for row in planned.values() for flags in row for run in recipe.candidates(flags)
        ]
        return print(*map(command_line, runs), sep="\n")
    for model in trained:
        app.runs.models.configuration(model)
    results.check_writable()

    pairs = [pair for pair in recipe.pairs if pair[0] in planned]
    models = {app.console.one_line(model): [model] for model in trained}
    lab = Lab(common, pairs, results.folder, models=models)
    for row in list(planned.values())[:1]:
        lab.rows(**row[0])  # a split that cannot be scored is found before any training
    numbers: Numbers = {
        "title": title(common, trained),
        "flags": spelled_out(common),
        "published": {label: row for label, row in recipe.published.items() if label in planned},
        "pictured": recipe.pictured,
        **recipe.train(lab, planned),
    }
    for measure in recipe.measures:
        numbers |= measure(lab)
    numbers |= {"commands": lab.commands, "caveats": lab.caveats}
    results.save(numbers)
    results.show()


def draw_curves(typed: Flags) -> None:
    check_matplotlib()
    found = {
        app.console.one_line(run): curves.read(Path(run).expanduser()) for run in typed["runs"]
    }
    folder = Path(typed["out"] or app.storage.hashed_folder("curves", typed["runs"])).expanduser()
    with app.storage.staged(folder) as stage:
        plots.save(plots.curves, {"title": "", "curves": found}, stage)
    print(folder / "curves.png")


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if argv[:1] != ["curves"]:
        words, swept = sweeps.taken_out(argv, RECIPES)
        typed = app.flags.understood(parser(), words)
        return app.cli.execute(experiment, typed | {"sweeps": swept})
    reader = app.flags.Parser(prog="python -m experiments curves", description=CURVES)
    reader.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder, finished or not")
    reader.add_argument("--out", help="the folder for curves.png (default: one under runs/)")
    app.cli.execute(draw_curves, app.flags.understood(reader, argv[1:]))
