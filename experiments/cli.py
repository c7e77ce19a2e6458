"""python -m experiments RECIPE: plan the runs, make them, save the numbers, and show them."""

import json
import shlex
import sys
from dataclasses import replace
from pathlib import Path

from rteafor import Recipe
from rteafor.app.console import as_command
from rteafor.app.flags import Parser, path
from rteafor.app.machine.processes import WORLD_SIZE
from rteafor.app.options import NAMES, RUNTIME_SETTINGS, Flags, options_of, spelled
from rteafor.app.runs.ablations import Variant
from rteafor.app.runs.folder import folder_for
from rteafor.app.runs.training import Plan
from rteafor.support.atomic import staged, write_files
from rteafor.support.messages import UserError, flag, one_line
from rteafor.support.settings import SEARCH, number, pick

from . import lab, measures, plots, report, sweeps
from .recipes import RECIPES, Experiment

CURVES = "draw the NLL, the KL and the validation loss of runs"
SWEPT = {*vars(Recipe()), *SEARCH, *vars(Variant())} - {"seed"}  # that is what --seeds is for


def parse(words: list[str]) -> Flags:
    recipes = "\n".join(f"  {name:<12}{recipe.about}" for name, recipe in RECIPES.items())
    parser = Parser(
        prog="python -m experiments",
        usage="%(prog)s RECIPE [--demo] [any flags of train, for every run]",
        description=f"The paper's experiments. Finished runs are not made again.\n\n{recipes}\n\n"
        f"  curves RUN...  {CURVES}\n\nIn compare, a flag may have several values: --alpha 0 1",
    )
    add = parser.add_argument
    add("recipe", choices=RECIPES, type=str.lower, metavar="RECIPE")
    add("--demo", action="store_true", help="on the synthetic demo, not at the paper's scale")
    add("--seeds", type=int, help="runs of each row, counting up from --seed")
    add("--trained", nargs="+", type=path, default=[], help="measure these models; train none")
    add("--list", action="store_true", help="only print the training commands")
    add("--redraw", action="store_true", help="only draw again from the saved numbers")
    about = "for compare, a method or a row to subtract (default: teacher forcing, else the first)"
    add("--baseline", action="append", default=[], help=f"{about}. It may be repeated")
    add("--out", type=path, help="the folder for the numbers and plots (default: under runs/)")
    parser.add_settings([name for name in NAMES["train"] if name != "out"], several=SWEPT)
    return parser.typed(words)


def settled(typed: Flags) -> tuple[Experiment, Flags]:
    """The recipe with its rows, and the flags that all its runs share."""
    recipe, flags = RECIPES[typed["recipe"]], pick(set(NAMES["train"]) - {"out"}, typed)
    lists = {name: flags.pop(name) for name in list(flags) if isinstance(flags[name], list)}
    swept = {name: values for name, values in lists.items() if len(values) > 1 or name == "method"}
    flags |= {name: values[0] for name, values in lists.items() if name not in swept}
    flags = {"dataset": "demo"} | flags if typed["demo"] else flags
    if typed["demo"] and flags["dataset"] != "demo":
        raise UserError("--demo brings its own data. Leave out either --demo or --dataset.")
    if typed["recipe"] == "compare":
        rows = sweeps.rows(swept, typed["baseline"])
        recipe = replace(recipe, rows=rows, pairs=sweeps.pairs(rows, typed["baseline"]))
    elif name := next(iter(swept), typed["baseline"] and "baseline"):
        raise UserError(f"This recipe has its own rows. Vary {flag(name)} with compare.")
    if (on_demo := flags.get("dataset") == "demo") and typed["recipe"] == "table1":
        rows = sweeps.rows({"method": list(sweeps.LABELS)}, [])  # its own rows name real data
        recipe = replace(recipe, rows=rows, pairs=sweeps.pairs(rows, []))
    if clash := flags.keys() & {*recipe.fixed}.union(*recipe.rows.values()):
        raise UserError(f"This recipe sets {flag(min(clash))} itself. Leave that flag out.")

    if recipe.seeds is None and typed["seeds"]:
        raise UserError("This recipe looks at one seed. Leave out --seeds; --seed chooses which.")
    if typed["trained"] and recipe.seeds is not None:
        able = ", ".join(name for name, other in RECIPES.items() if other.seeds is None)
        raise UserError(f"This recipe trains its own models. --trained goes with {able}.")
    unused = [x for x in flags if x == "model" or x not in NAMES["evaluate"]]
    if typed["trained"] and (unused := unused + ["list"] * typed["list"]):
        raise UserError(f"With --trained nothing is trained. Leave out {flag(unused[0])}.")
    scale = {x: y for x, y in recipe.scale.items() if x != "epochs" or "steps" not in flags}
    return recipe, flags if on_demo else scale | flags


def plan(recipe: Experiment, common: Flags, seeds: int) -> dict[str, list[Flags]]:
    """For each row, the flags of each seed's run."""
    planned, first = {}, common.get("seed", 0)
    for label, row in recipe.rows.items():
        if "dataset" not in (flags := common | row):
            raise UserError("This recipe needs data. Name a --dataset, or try it with --demo.")
        for name in sweeps.unread(flags.get("method", "rteafor")):
            flags.pop(name, None)  # so that, say, another --alpha finds the baseline's old runs
        planned[label] = [flags | {"seed": first + offset} for offset in range(seeds)]
    return planned


def title(common: Flags, trained: list[str]) -> str:
    if (dataset := common.get("dataset", "the paper's data")) == "demo":
        return "The demo: synthetic text, which says nothing about real summaries"
    model = "" if trained or "dataset" not in common else options_of(common)[0].model
    return one_line(" on ".join(Path(name).name for name in (model, dataset) if name))


def experiment(typed: Flags) -> None:
    name, trained, (recipe, common) = typed["recipe"], typed["trained"], settled(typed)
    seeds = recipe.seeds or 1 if typed["seeds"] is None else number("seeds", typed["seeds"], 1, 100)
    key = [
        sorted(x for x in common.items() if x[0] not in RUNTIME_SETTINGS),
        seeds,
        trained,
        recipe.pairs,
    ]
    folder = Path(typed["out"] or folder_for(name, "results", key)).expanduser()
    if typed["redraw"]:
        return report.show(name, folder)
    planned = {} if trained else plan(recipe, common, seeds)
    if typed["list"]:
        return print(*(lab.command_line(run) for row in planned.values() for run in row), sep="\n")
    if WORLD_SIZE > 1:
        raise UserError("A recipe is one process. Give torchrun the commands that --list prints.")
    for row in planned.values():  # so that a wrong setting is found before any training
        Plan(row[0])
    report.check_writable(name, folder)

    if trained:
        own = pick(["split"], next(iter(recipe.rows.values())))
        runs = lab.given(trained, common | own, recipe.measures)
    else:
        runs = lab.trained(planned, recipe.measures, folder / "kept")
    first, *others = runs  # where a recipe has no baselines, each model is compared with the first
    pairs = [pair for pair in recipe.pairs if pair[0] in runs]
    pairs = pairs or [(label, first) for label in others if recipe.seeds is None]
    numbers = {"format_version": lab.FORMAT_VERSION, "recipe": name}
    numbers |= {"title": title(common, trained), "flags": shlex.join(spelled(common))}
    numbers |= {"published": pick(runs, recipe.published), "pictured": recipe.pictured}
    numbers |= measures.joined(runs, recipe.measures, pairs)
    numbers["samples"] = lab.samples(runs, pairs[0]) if name == "compare" else []
    made = [run for row in runs.values() for run in row if "command" in run]
    numbers["commands"] = [run["command"] for run in made]
    numbers["resumed"] = [run["command"] for run in made if len(run["code"]) > 1]
    write_files(folder, {"results.json": json.dumps(numbers, indent=1).encode() + b"\n"})
    report.show(name, folder)


def draw_curves(words: list[str]) -> None:
    parser = Parser(prog="python -m experiments curves", description=CURVES)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder, finished or not")
    parser.add_argument("--out", help="the folder for curves.png (default: one under runs/)")
    typed = parser.typed(words)
    found = {one_line(run): measures.curves(Path(run).expanduser()) for run in typed["runs"]}
    folder = Path(typed["out"] or folder_for("runs", "curves", typed["runs"])).expanduser()
    with staged(folder) as stage:
        plots.save("curves", {"title": "", "curves": found}, stage)
    print(folder / "curves.png")


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    with as_command():
        draw_curves(argv[1:]) if argv[:1] == ["curves"] else experiment(parse(argv))
