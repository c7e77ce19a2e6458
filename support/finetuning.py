"""What `rteafor.finetune` does around the loop: it checks its arguments, and keeps the best."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from . import leakage
from .devices import own_random_numbers
from .inputs import as_pairs
from .messages import progress_bar
from .settings import SEARCH, Settings, check_keywords, names, one_of, pick

if TYPE_CHECKING:
    from ..rteafor import Metrics, Recipe, Trainer

OTHER_KEYWORDS = ["device", "precision", "max_tokens", "validation", "progress", "preset"]


def check_chosen(chosen: Settings, recipe: "type[Recipe]") -> None:
    check_keywords(chosen, [*names(recipe), *SEARCH, *OTHER_KEYWORDS])


def preset_named(name: str | None, presets: Mapping[str, Settings]) -> Settings:
    return {} if name is None else presets[one_of("preset", name, presets)]


def read_data(pairs: Iterable[object], validation: Iterable[object] | None) -> leakage.TrainingData:
    held_out = [] if validation is None else as_pairs(validation, "validation")
    stories = [(document, [summary]) for document, summary in held_out]
    return leakage.training_data(as_pairs(pairs), held_out, stories)


def fit_and_keep_best(trainer: "Trainer", progress: bool) -> "list[Metrics]":
    """Returns each update's metrics. The model ends with its best weights, after Ctrl-C too."""
    log = []
    best_weights = None
    shown: Metrics = {}
    bar = progress_bar("training", trainer.recipe.steps, progress, unit="update")
    try:
        with own_random_numbers(), bar:
            for metrics, is_best in trainer.fit():
                if is_best:
                    weights = trainer.model.state_dict()
                    best_weights = {name: x.to("cpu", copy=True) for name, x in weights.items()}
                log.append(metrics)
                shown |= pick(["loss", "validation_rouge1"], metrics)
                bar.set_postfix(shown, refresh=False)
                bar.update()
    finally:
        if best_weights:
            trainer.model.load_state_dict(best_weights)
        trainer.model.eval()
    return log
