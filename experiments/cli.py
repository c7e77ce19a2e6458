"""python -m experiments RECIPE: plan the runs, make them, save the numbers, and show them."""

import argparse
import hashlib
import json
from importlib.util import find_spec
from pathlib import Path

from app import cli, models, paper, processes
from app.console import UserError, one_line
from app.run import check_version, reading
from app.settings import IGNORED, MACHINE, Settings, applicable, check_views, spelled
from app.storage import staged

from . import plots
from .recipes import RECIPES, Recipe
from .runner import Flags, Lab, Numbers, command_line

FORMAT_VERSION = 1  # of results.json and scores.jsonl


def parser() -> cli.Parser:
    recipes = "\n".join(f"  {name:<9}{recipe.about}" for name, recipe in RECIPES.items())
    parser = cli.Parser(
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
    add("--seeds", type=cli.number(int, 1, 100), help="runs of each row, counting up from --seed")
    add("--trained", nargs="+", type=cli.model_name, metavar="M", help="measure these; train none")
    add("--list", action="store_true", help="only print the training commands")
    add("--redraw", action="store_true", help="only draw again from the saved numbers")
    cli.add_settings(parser, "train")
    add("--out", help="the folder for the numbers and plots (default: one under runs/)")
    return parser


def parsed(words: str) -> Flags:
    parser = cli.Parser()
    cli.add_settings(parser, "train")
    return vars(parser.parse_args(words.split()))


def common_flags(recipe: Recipe, typed: Flags, demo: bool) -> Flags:
    if demo and typed.get("dataset", "demo") != "demo":
        raise UserError("--demo brings its own data. Leave out either --demo or --dataset.")
    flags = ({"dataset": "demo"} if demo else parsed(recipe.scale)) | typed
    if "steps" in flags:
        flags.pop("epochs", None)
    return flags


def plan(recipe: Recipe, common: Flags, seeds: int) -> dict[str, list[Flags]]:
    """For each row, the flags of each seed's run."""
    on_demo = common.get("dataset") == "demo"
    runs = recipe.demo_runs if on_demo and recipe.demo_runs else recipe.runs
    rows = {label: parsed(words) for label, words in runs.items()}
    if clash := [name for row in rows.values() for name in row if name in common]:
        raise UserError(f"This recipe sets {spelled(clash[0])} itself. Leave that flag out.")

    planned, first = {}, common.get("seed", Settings.seed)
    for label, row in rows.items():
        flags = common | row
        if "dataset" not in flags:
            raise UserError("This recipe needs data. Name a --dataset, or try it with --demo.")
        for name in IGNORED[flags.get("method", Settings.method)]:
            flags.pop(name, None)  # so that, say, another --alpha finds the baseline's old runs
        check_views(flags)
        count = 1 if label in recipe.one_seed else seeds
        planned[label] = [flags | {"seed": first + offset} for offset in range(count)]
    return planned


def title(common: Flags, trained: list[str]) -> str:
    dataset = common.get("dataset", "the paper's data")
    if dataset == "demo":
        return "The demo: synthetic text, which says nothing about real summaries"
    model = "" if trained or "dataset" not in common else common.get("model", paper.BART)
    return one_line(" on ".join(Path(name).name for name in (model, dataset) if name))


def folder_for(name: str, common: Flags, seeds: int, trained: list[str]) -> Path:
    chosen = sorted((key, value) for key, value in common.items() if key not in MACHINE)
    digest = hashlib.sha256(repr([chosen, seeds, trained]).encode()).hexdigest()[:8]
    return Path("runs", f"{name}-{digest}")


def read_results(folder: Path, name: str) -> Numbers:
    path = folder / "results.json"
    with reading(path, remedy="Run the recipe without --redraw, or name another --out"):
        numbers = json.loads(path.read_bytes())
        check_version(numbers, path, FORMAT_VERSION)
        if numbers["recipe"] != name:
            raise UserError(f"{folder} holds the results of {numbers['recipe']}. Change --out.")
    return numbers


def save_results(numbers: Numbers, folder: Path) -> None:
    with staged(folder) as stage:
        if articles := numbers.pop("articles", None):
            lines = [json.dumps(line, separators=(",", ":")) + "\n" for line in articles]
            (stage / "scores.jsonl").write_text("".join(lines))
        (stage / "results.json").write_text(json.dumps(numbers, indent=1) + "\n")


def draw(recipe: Recipe, numbers: Numbers, folder: Path) -> None:
    report = "\n\n".join([numbers["title"], *(table(numbers) for table in recipe.tables)])
    with staged(folder) as stage:
        (stage / "report.txt").write_text(report + "\n", encoding="utf-8")
        for plot in recipe.plots:
            plots.save(plot, numbers, stage)
    files = ["results.json", "report.txt", *(f"{plot.__name__}.png" for plot in recipe.plots)]
    print(f"{report}\n\nSaved in {folder}: {', '.join(files)}")


def check(recipe: Recipe, typed: Flags) -> None:
    """Whatever would spoil the experiment, before its first run."""
    if processes.WORLD_SIZE > 1:
        raise UserError("A recipe is one process. Give torchrun the commands that --list prints.")
    if recipe.seeds is None and typed["seeds"]:
        raise UserError("This recipe looks at one seed. Leave out --seeds; --seed chooses which.")
    if recipe.seeds is not None and typed["trained"]:
        able = ", ".join(name for name, other in RECIPES.items() if other.seeds is None)
        raise UserError(f"This recipe trains its own models. --trained goes with {able}.")
    if recipe.plots and not typed["list"] and not find_spec("matplotlib"):
        raise UserError('This recipe draws with matplotlib. Run: pip install -e ".[plots]"')
    for name in typed["trained"] or []:
        models.locate(name)


def experiment(typed: Flags) -> None:
    name, trained = typed["recipe"], typed["trained"] or []
    recipe = RECIPES[name]
    check(recipe, typed)
    flags = {key: typed[key] for key in applicable(Settings(), "train") if key in typed}
    out, seeds = flags.pop("out"), typed["seeds"] or recipe.seeds or 1
    common = common_flags(recipe, flags, typed["demo"] or flags.get("dataset") == "demo")
    folder = Path(out).expanduser() if out else folder_for(name, common, seeds, trained)
    if typed["redraw"]:
        return draw(recipe, read_results(folder, name), folder)

    planned = plan(recipe, common, seeds)  # which also checks the flags
    planned = {} if trained else planned
    lines = [command_line("train", run) for runs in planned.values() for run in runs]
    if typed["list"]:
        return print(*lines, sep="\n")
    if (folder / "results.json").exists():
        read_results(folder, name)  # only this recipe's results may be replaced
    with staged(folder):
        pass  # a folder that cannot be written is found now, not after the runs

    baselines = {label: other for label, other in recipe.baselines.items() if label in planned}
    lab = Lab(common, baselines, models={one_line(model): model for model in trained})
    lab.train(planned)
    numbers: Numbers = {"format_version": FORMAT_VERSION, "recipe": name, "commands": lines}
    numbers["title"] = title(common, trained)
    numbers["published"] = {k: v for k, v in recipe.published.items() if k in planned}
    for measure in recipe.measures:
        numbers |= measure(lab)
    save_results(numbers, folder)
    draw(recipe, read_results(folder, name), folder)


def main(argv: list[str]) -> None:
    cli.execute(experiment, cli.understood(parser(), "train", argv))
