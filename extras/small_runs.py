"""What the demo, the headlines and `--model tiny` bring to a command: defaults, and baselines."""

from dataclasses import replace
from pathlib import Path

from ..data import Row
from ..support.flags import Options
from ..support.scores import mean_rouge
from ..support.settings import Settings
from . import demo
from .tiny import TINY

# What our own two data sets bring: short lengths, and a model that is trained from scratch.
SHORT = {"max_source_len": 64, "max_target_len": 32, "max_len": 32}
OWN_PRESETS = {"demo": SHORT | {"steps": 500}, "headlines": SHORT | {"max_source_len": 48}}
OWN_MODELS = {"demo": "demo", "headlines": "tiny"}
DEMO_LR = 1.5e-3  # at twice this, one seed in five did not learn to read in time


def is_ours(name: str, ours: str) -> bool:
    """Whether a name means our tiny model or our headlines. A user's own folder comes first."""
    return name == ours and not Path(name).exists()


def with_their_defaults(
    options: Options, preset: Settings, is_model_named: bool
) -> tuple[Options, Settings]:
    dataset = options.dataset
    if dataset == "demo" or is_ours(dataset, "headlines"):
        if not is_model_named:
            options = replace(options, model=OWN_MODELS[dataset])
        if not options.preset:
            preset = OWN_PRESETS[dataset]
    if options.model == dataset == "demo":
        return replace(options, scratch=demo.CONFIG), {**preset, "lr": DEMO_LR}
    if is_ours(options.model, "tiny"):
        return replace(options, scratch=TINY), preset
    return options, preset


def baselines(dataset: str, rows: list[Row]) -> dict[str, dict[str, float]]:
    """For our own data sets, the scores that take no learning."""
    references = [row.references for row in rows]
    if dataset == "demo":  # what the templates alone are worth
        others = [row.summary for row in rows[1:] + rows[:1]]
        return {"other documents' summaries": mean_rouge(others, references, progress=False)}
    if dataset == "headlines":  # what copying is worth
        starts = [" ".join(row.document.split()[:12]) for row in rows]
        return {"the first twelve words": mean_rouge(starts, references, progress=False)}
    return {}
