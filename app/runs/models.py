"""What --model names."""

from pathlib import Path

from ... import Summarizer
from ...model import Config
from ...support import loading
from ...support.hashing import digest
from ...support.hub import locate
from ...support.messages import UserError
from ...support.stored import Json, read_json
from ...support.tiny import TINY
from ..files import demo
from ..options import Options, is_ours
from . import old_formats

METHODS_IN_WORDS = {
    "teacher-forcing": "teacher forcing: it saw only true words",
    "augmentation": "masking alone: it saw true and masked words, with no KL term",
    "rteafor": "R-TeaFor: it saw true and masked words, and had to predict the same after both",
}


def scratch_config(options: Options) -> Config | None:
    """The config of a model that is trained from scratch. None for one that is loaded."""
    if options.model == options.dataset == "demo":
        return demo.CONFIG
    return TINY if is_ours(options.model, "tiny") else None


def configuration(name: str) -> Config:
    """So that a run is planned, and perhaps refused, before its weights are downloaded."""
    if is_ours(name, "tiny"):
        raise UserError("tiny knows nothing yet. Train it, and name its run's folder.")
    return loading.load_config(locate(name, weights=False))


def load(name: str | Path) -> Summarizer:
    summarizer = loading.load(name)
    if not summarizer.learned:
        summarizer.learned = old_formats.learned(locate(name, weights=False).parent)
    return summarizer


def training_record(name: str) -> Json:
    """The run.json of the run that trained this model. It is empty for any other model."""
    folder = locate(name, weights=False)
    record = read_json(folder.parent / "run.json") if folder.name == "model" else {}
    return record if record.get("command") == "train" else {}


def starting_model(name: str) -> str:
    """The --model of a run. Any other model is its own."""
    record = training_record(name)
    return record["settings"]["model"] if record else name


def about(name: str) -> str:
    """What a run's model is, for the page. Of any other model, we know only what it holds."""
    record = training_record(name)
    if not record:
        return ""
    settings = record["settings"]
    model, dataset = (Path(settings[key]).name for key in ("model", "dataset"))
    steps = record.get("updates") or settings["steps"]
    method = METHODS_IN_WORDS.get(settings["method"], f"the method {settings['method']}")
    return f"The model {model}, trained on {dataset} for up to {steps:,} updates, by {method}."


def fingerprint(summarizer: Summarizer) -> str:
    """Of all that decides what it learns and writes, wherever it lies, but for its search."""
    config = repr(summarizer.model.config)
    vocabulary = summarizer.tokenizer.files().values()
    weights = (x.numpy().data for x in summarizer.model.state_dict().values())
    return digest([config, *vocabulary, *sorted(summarizer.learned), *weights])
