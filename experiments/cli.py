"""python -m experiments RECIPE: plan the runs, make them, save the numbers, and show them."""

import json
import shlex
import sys
from dataclasses import replace
from pathlib import Path

from rteafor import FLAGS, METHODS, PRESETS, Recipe, read_settings
from rteafor.support.cpu import keep_freed_memory
from rteafor.support.devices import WORLD_SIZE
from rteafor.support.files import staged
from rteafor.support.flags import (
    RUNTIME_SETTINGS,
    Flags,
    Parser,
    Variant,
    choose_options,
    fields_of,
    own_flags,
    path_name,
    spelled,
)
from rteafor.support.messages import UserError, as_command, flag, one_line, print_status
from rteafor.support.run import folder_for
from rteafor.support.settings import names, number, omit, pick
from rteafor.support.summarizer import SEARCH

from . import lab, measures, plots, report, sweeps
from .recipes import RECIPES, Experiment
from .results import FORMAT_VERSION, Comparison, Results
from .seeds import Study

CURVES = "draw the NLL, the KL and the validation loss of runs"
RUN_FLAGS = omit(["out"], fields_of("train", FLAGS))
SWEPT = {*names(Recipe), *SEARCH, *names(Variant)} - {"seed", "hours"}  # see --seeds and --steps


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
    add("--list", action="store_true", help="only print the training commands")
    add("--redraw", action="store_true", help="only draw again from the saved numbers")
    about = "for compare, a method or a row to subtract (default: teacher forcing, else the first)"
    add("--baseline", action="append", default=[], help=f"{about}. It may be repeated")
    add("--out", type=path_name, help="the folder for the numbers and plots (default: under runs/)")
    own = own_flags([word for word in words if word not in RECIPES], Recipe, METHODS)
    parser.add_settings(RUN_FLAGS | own, several={*SWEPT, *own})
    typed = parser.typed(words)
    return typed | {"run_flags": pick([*RUN_FLAGS, *own], typed)}


# ---- From what was typed to the runs. ------------------------------------------------------------


def split_flags(typed: Flags) -> tuple[Flags, Flags]:
    """The flags that all runs share, and those that are swept, with their lists of values."""
    flags = typed["run_flags"]
    lists = {name: value for name, value in flags.items() if isinstance(value, list)}
    shared = omit(lists, flags)
    swept = {}
    for name, values in lists.items():
        if len(values) > 1 or name == "method":
            swept[name] = values
        else:
            shared[name] = values[0]

    if typed["demo"]:
        shared = {"dataset": "demo"} | shared
        if shared["dataset"] != "demo":
            raise UserError("--demo brings its own data. Leave out either --demo or --dataset.")
    return shared, swept


def with_rows(typed: Flags, shared: Flags, swept: Flags) -> Experiment:
    """The recipe. Those of compare, and of table1 on the demo, get their rows here."""
    recipe = RECIPES[typed["recipe"]]
    baselines = typed["baseline"]
    if typed["recipe"] != "compare":
        if swept or baselines:
            name = next(iter(swept), "baseline")
            raise UserError(f"This recipe has its own rows. Vary {flag(name)} with compare.")
        if typed["recipe"] != "table1":
            return recipe
        if shared.get("dataset") != "demo":
            return part_of(recipe, pick(["dataset", "model"], shared))
        swept = {"method": list(sweeps.LABELS)}  # table1's own rows name real data
    rows = sweeps.rows(swept, baselines)
    return replace(recipe, rows=rows, comparisons=sweeps.comparisons(rows, baselines))


def part_of(table: Experiment, wanted: Flags) -> Experiment:
    """The rows of Table 1 that have this --dataset and this --model."""
    for name, value in wanted.items():
        choices = dict.fromkeys(row[name] for row in table.rows.values())
        if value not in choices:
            raise UserError(f"Table 1 has no {value}. Set {flag(name)} to {' or '.join(choices)}.")
    rows = {}
    for label, row in table.rows.items():
        if wanted.items() <= row.items():
            rows[label] = omit(wanted, row)
    return replace(table, rows=rows)


def check_flags(typed: Flags, recipe: Experiment, shared: Flags) -> None:
    own = set(recipe.fixed).union(*recipe.rows.values())
    if clash := own.intersection(shared):
        raise UserError(f"This recipe sets {flag(min(clash))} itself. Leave that flag out.")
    if recipe.seeds is None and typed["seeds"]:
        raise UserError("This recipe looks at one seed. Leave out --seeds; --seed chooses which.")


def at_scale(recipe: Experiment, shared: Flags) -> Flags:
    """The typed flags over the recipe's own, which the demo does without."""
    if shared.get("dataset") == "demo":
        return shared
    scale = omit(["epochs"], recipe.scale) if "steps" in shared else recipe.scale
    return scale | shared


def plan(recipe: Experiment, common: Flags, seeds: int) -> dict[str, list[Flags]]:
    """For each row, the flags of each seed's run."""
    first_seed = common.get("seed", 0)
    planned = {}
    for label, row in recipe.rows.items():
        flags = common | row
        if "dataset" not in flags:
            raise UserError("This recipe needs data. Name a --dataset, or try it with --demo.")
        # With these left out, another --alpha, say, finds the baseline's earlier runs.
        flags = omit(sweeps.unused_settings(flags.get("method", "rteafor"), flags), flags)
        planned[label] = [flags | {"seed": first_seed + offset} for offset in range(seeds)]
    return planned


def with_steps_for_hours(recipe: Experiment, common: Flags, folder: Path) -> Flags:
    """Every row and seed makes the same number of updates, however the machine's load changes."""
    if own := {"steps", "epochs"} & set().union(*recipe.rows.values()):
        raise UserError(f"These rows have their own {flag(min(own))}. Leave out --hours.")
    rows = [first for [first] in plan(recipe, common, seeds=1).values()]
    steps = lab.shared_updates(rows, common, folder)
    print_status(
        f"Every run makes {steps} updates, which is what the slowest row fits into --hours."
    )
    return omit(["hours", "epochs"], common) | {"steps": steps}


# ---- From the runs to their results. -------------------------------------------------------------


def title(common: Flags) -> str:
    dataset = common.get("dataset", "the paper's data")
    if dataset == "demo":
        return "The demo: synthetic text, which says nothing about real summaries"
    if "dataset" not in common:
        return dataset
    options, _ = choose_options(common, PRESETS)
    return one_line(f"{Path(options.model).name} on {Path(dataset).name}")


def comparisons_of(recipe: Experiment, labels: list[str]) -> list[Comparison]:
    """Where a recipe of one seed has no baselines, each model is compared with the first."""
    comparisons = [(row, baseline) for row, baseline in recipe.comparisons if row in labels]
    if comparisons or recipe.seeds is not None:
        return comparisons
    return [(label, labels[0]) for label in labels[1:]]


def results_of(name: str, recipe: Experiment, runs: dict[str, list[lab.Measured]]) -> Results:
    comparisons = comparisons_of(recipe, list(runs))
    numbers = {label: [run.numbers for run in row] for label, row in runs.items()}
    made = [run for row in numbers.values() for run in row]
    has_samples = name == "compare" and lab.have_texts(runs)
    return {
        "format_version": FORMAT_VERSION,
        "recipe": name,
        "published": pick(runs, recipe.published),
        "pictured": list(recipe.pictured),
        **Study(numbers, comparisons).results(recipe.measures),
        "samples": lab.samples(runs, comparisons[-1]) if has_samples else [],
        "commands": [run["command"] for run in made],
        "resumed": [run["command"] for run in made if len(run["code"]) > 1],
    }


def experiment(typed: Flags) -> None:
    name = typed["recipe"]
    shared, swept = split_flags(typed)
    recipe = with_rows(typed, shared, swept)
    check_flags(typed, recipe, shared)
    common = at_scale(recipe, shared)
    seeds = recipe.seeds or 1
    if typed["seeds"] is not None:
        seeds = number("seeds", typed["seeds"], int, low=1, high=100)
    # The key's shape names the folders that users have, so it must not change.
    key = [sorted(omit(RUNTIME_SETTINGS, common).items()), seeds, [], recipe.comparisons]
    folder = Path(typed["out"] or folder_for(name, "results", key)).expanduser()
    if typed["redraw"]:
        report.show(name, folder)
        return

    if "hours" in common:
        common = with_steps_for_hours(recipe, common, folder)
    planned = plan(recipe, common, seeds)
    if typed["list"]:
        print("\n".join(lab.command_line(run) for row in planned.values() for run in row))
        return
    if WORLD_SIZE > 1:
        raise UserError("A recipe is one process. Give torchrun the commands that --list prints.")
    for row in planned.values():  # so that a wrong setting is found before any training
        read_settings(row[0])
    earlier = report.check_writable(name, folder)

    # A folder under runs/ is named by its command, and follows that command's data and models.
    laboratory = lab.Lab(folder, recipe.measures, earlier if typed["out"] else None)
    runs = laboratory.train(planned)
    results = results_of(name, recipe, runs)
    results["title"] = title(common)
    results["flags"] = shlex.join(spelled(omit(["resume"], common)))
    results["inputs"] = laboratory.inputs
    with staged(folder) as stage:
        (stage / "results.json").write_text(json.dumps(results, indent=1) + "\n")
        if lab.have_texts(runs):
            lab.write_examples(runs, stage / "examples.jsonl")
    report.show(name, folder)


def draw_curves(words: list[str]) -> None:
    parser = Parser(prog="python -m experiments curves", description=CURVES)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder, finished or not")
    parser.add_argument("--out", help="the folder for curves.png (default: one under runs/)")
    typed = parser.typed(words)
    curves = {one_line(run): measures.curves(Path(run).expanduser()) for run in typed["runs"]}
    folder = Path(typed["out"] or folder_for("runs", "curves", typed["runs"])).expanduser()
    with staged(folder) as stage:
        plots.save("curves", Results(title="", curves=curves), stage)
    print(folder / "curves.png")


def main(argv: list[str] | None = None) -> None:
    keep_freed_memory()
    argv = sys.argv[1:] if argv is None else argv
    with as_command():
        if argv[:1] == ["curves"]:
            draw_curves(argv[1:])
        else:
            experiment(parse(argv))
