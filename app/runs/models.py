"""What --model names."""

from pathlib import Path

from ... import Summarizer
from ...model import Config
from ...support import loading
from ...support.hub import locate
from ...support.leakage import digest
from ...support.messages import UserError
from ...support.tiny import TINY
from ..files import demo
from ..options import Options, is_ours
from . import old_formats


def from_scratch(options: Options) -> Config | None:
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


def fingerprint(summarizer: Summarizer) -> str:
    """Of all that decides what it learns and writes, wherever it lies, but for its search."""
    weights = (x.numpy().data for x in summarizer.model.state_dict().values())
    vocabulary, learned = summarizer.tokenizer.files().values(), sorted(summarizer.learned)
    return digest([repr(summarizer.model.config), *vocabulary, *learned, *weights])
