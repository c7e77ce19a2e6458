"""From defaults, a preset and the user's choices to the settings that are in force."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from ..beam import Search
from ..model import Config
from .messages import UserError, named, notice
from .methods import own_defaults, unused_settings
from .settings import SEARCH, Settings, choose, choose_search, names, omit, one_of, pick

if TYPE_CHECKING:
    from ..rteafor import Method, Recipe


def choose_recipe(
    recipe: "type[Recipe]",
    methods: "Mapping[str, Method]",
    defaults: Settings,
    chosen: Settings,
    config: Config,
) -> "Recipe":
    """A setting is what was chosen, else the method's own default, else that in `defaults`."""
    method = chosen.get("method", "rteafor")
    if not callable(method):
        method = methods[one_of("method", method, methods)]
    unused = [name for name in unused_settings(method, methods.values(), recipe) if name in chosen]
    if unused:
        notice(f"This method makes no use of {' or '.join(map(named, unused))}.")

    if "epochs" in chosen:
        if chosen.get("steps"):
            problem = f"{named('steps')} and {named('epochs')} both set the length"
            raise UserError(f"{problem}. Drop one.")
        defaults = omit(["steps"], defaults)  # the epochs replace a preset's steps
    defaults = {**defaults, **own_defaults(method, recipe)}
    return choose(recipe(**pick(names(recipe), defaults)), {**chosen, "method": method}, config)


def search_after(recipe: "Recipe", preset: Settings, chosen: Settings, config: Config) -> Search:
    """How the trained model searches. It reads as much of a document as it was trained on."""
    search = replace(Search(**pick(SEARCH, preset)), max_source_len=recipe.max_source_len)
    if "max_target_len" in chosen or "max_len" not in preset:
        search = replace(search, max_len=recipe.max_target_len)
    return choose_search(search, chosen, config)
