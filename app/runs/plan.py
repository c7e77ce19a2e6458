"""All that can be decided or refused from the flags alone, before any large download."""

from dataclasses import dataclass, replace

from ... import METHODS, Recipe, make_recipe
from ...beam import Search
from ...model import Config
from ...support import methods
from ...support.devices import Machine
from ...support.settings import SEARCH, choose, pick
from ...support.sizing import choose_machine
from ..files.columns import Columns
from ..machine.processes import RANK, WORLD_SIZE
from ..options import NAMES, READING, Flags, Options, announce, options_of
from . import ablations, code, models
from .ablations import Variant
from .code import NamedMethod
from .folder import Run


@dataclass(frozen=True)
class Plan:
    typed: Flags
    options: Options
    columns: Columns
    method: NamedMethod
    variant: Variant
    config: Config  # the starting model's
    recipe: Recipe
    search: Search
    machine: Machine

    def deciding_settings(self, rows: int) -> Flags:
        """Those that decide the weights, in a run on so many pairs."""
        settings = vars(self.recipe.for_rows(rows)) | vars(self.variant)
        settings["method"] = self.method.name
        del settings["epochs"]  # by now they have become steps
        return settings

    def all_settings(self, rows: int) -> Flags:
        settings = vars(self.options) | self.deciding_settings(rows)
        settings |= pick(SEARCH, vars(self.search))
        settings |= pick(READING, self.typed)
        settings |= vars(self.machine)
        return pick(NAMES["train"], settings)

    def announce(self, run: Run) -> None:
        hidden = methods.unused_settings(self.recipe.method, METHODS.values(), Recipe)
        if self.recipe.hours is not None:
            hidden += ["steps", "warmup"]  # they are not yet known
        settings = run.settings | dict.fromkeys(hidden) | {"out": run.folder}
        if self.machine.search_precision != self.machine.precision:
            settings["precision"] = "auto"  # no other value would choose these two
        announce(settings)


def make_plan(typed: Flags) -> Plan:
    options, preset = options_of(typed)
    method = code.method_named(typed.get("method", "rteafor"))
    variant = ablations.variant_of(typed, method.function)
    config = models.scratch_config(options) or models.configuration(options.model)
    recipe, search = make_recipe(config, preset, typed | {"method": method.function})
    machine = choose_machine(config, search, typed, variant.encoder_passes)
    machine = replace(machine, rank=RANK, world_size=WORLD_SIZE)
    columns = choose(Columns(shows_guess=True), typed)
    return Plan(typed, options, columns, method, variant, config, recipe, search, machine)
