"""The README.md that the Hub shows of an export. It has no texts of the data, and no paths."""

import textwrap
from pathlib import Path

from ..data import DATASETS
from .files import HUB_NAME, Json, read_json, unfinished_run
from .flags import MACHINE_FLAGS, OPTION_FLAGS, Variant, spelled
from .scores import labelled, score_table
from .settings import omit, pick


def model_card(run: Path) -> dict[str, bytes]:
    """The file, by its name. A folder that is no training run gives none."""
    from huggingface_hub import ModelCard, ModelCardData

    record = read_json(run / "run.json")
    if record.get("command") != "train":
        return {}
    settings = record["settings"]
    start = settings["model"]
    dataset = settings["dataset"]
    about = ModelCardData(library_name="transformers", pipeline_tag="summarization")
    if came_from_the_hub(start):
        about.base_model = start
    if dataset in DATASETS:
        about.datasets = [DATASETS[dataset][0].partition(":")[0]]

    parts = [
        f"---\n{about.to_yaml()}\n---",
        f"# {Path(start).name}, trained on {Path(dataset).name}",
        f"The code of R-TeaFor trained it from {about.base_model or Path(start).name}, with:",
        f"    {' '.join(spelled(settings_that_acted(record)))}",
    ]
    if scores := read_json(run / "metrics.json"):
        rows = f"the {settings['split']} split"
        if settings.get("limit"):
            rows = f"the first {settings['limit']} rows of {rows}"
        if learned := scores.get("learned_rows_left_out"):
            rows += f", without {learned} rows that it had learned"
        parts.append(f"It scores as follows on {rows}.")
        parts.append(textwrap.indent(score_table(labelled("this model", scores)), "    "))
    if unfinished := unfinished_run(run / "model"):
        parts.append(str(unfinished))
    return {"README.md": str(ModelCard("\n\n".join(parts) + "\n")).encode()}


def came_from_the_hub(name: str) -> bool:
    """A folder may have a name of the same form, so we ask the Hub's cache."""
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        return bool(HUB_NAME.fullmatch(name) and try_to_load_from_cache(name, "config.json"))
    except errors.HFValidationError:
        return False


def settings_that_acted(record: Json) -> Json:
    settings = record["settings"]
    shown: Json = {name: x for name, x in settings.items() if isinstance(x, int | float)}
    shown = omit([*OPTION_FLAGS, *MACHINE_FLAGS], shown)
    shown |= pick(["method", "augment", "train_limit"], settings)
    if settings.get("hours"):  # the updates that fitted were fewer, and so was the warm-up
        shown = omit(["hours", "warmup"], shown) | {"steps": record.get("updates")}

    # Where a run does not say what its method left unused, only R-TeaFor is sure to use these.
    unsure = [] if settings["method"] == "rteafor" else ["alpha", "beta"]
    shown = omit(record.get("unused_settings", unsure), shown)
    plain = vars(Variant())
    return {name: x for name, x in shown.items() if x is not None and x != plain.get(name)}
