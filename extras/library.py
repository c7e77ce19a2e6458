"""The library's calls that the paper's commands never need. `rteafor` hands them on."""

from collections.abc import Mapping
from functools import partial

from rteafor import ALPHA, BETA, Recipe, mask_tokens, rteafor_loss

from ..support.settings import choose
from ..support.summarizer import Summarizer
from . import demo
from .explain.figures import explained
from .explain.page import View
from .explain.views import Equations
from .intervals import difference
from .tiny import untrained

__all__ = ["demo", "difference", "explain", "untrained"]


def explain(
    summarizers: Summarizer | Mapping[str, Summarizer],
    document: str,
    summary: str | None = None,  # else the first model's own
    *,
    alpha: float = ALPHA,
    beta: float = BETA,
    seed: int = 0,
    **options: object,  # `about`, `mistakes`, and those of `summarize`
) -> View:
    """The two views of one summary, what follows a wrong word in it, and the search, as a page."""
    choose(Recipe(), {"alpha": alpha, "beta": beta, "seed": seed})  # checks their limits
    equations = Equations(partial(mask_tokens, beta=beta), rteafor_loss, alpha, seed)
    return explained(summarizers, document, summary, equations, options)
