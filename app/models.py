"""convert_weights.load, with a short message for whatever is wrong with the model's files."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from traceback import extract_tb

import torch
from huggingface_hub.errors import RepositoryNotFoundError

from . import demo
from .console import UserError, cause, explained, note
from .core import FIVE, Config, Summarizer, Transformer, convert_weights
from .storage import BUGS, digest, reading


@contextmanager
def loading(name: str) -> Iterator[None]:
    with explained(), reading(f"A file of the model {name}", "Copy or download it again"):
        try:
            yield
        except pickle.UnpicklingError as error:
            problem = "its pickle holds more than weights, or is damaged. Use safetensors"
            raise UserError(f"Cannot load the model {name}: {problem}.") from error
        except ValueError as error:  # one that the five files raise ends with its remedy
            if extract_tb(error.__traceback__)[-1].filename not in [m.__file__ for m in FIVE]:
                raise
            raise UserError(f"Cannot load the model {name}: {cause(error)}.") from error


def locate(name: str, weights: bool = False) -> Path:
    with loading(name):
        try:
            return convert_weights.locate(name, weights)
        except RepositoryNotFoundError as error:
            raise UserError(
                f"{name} is neither a folder nor a model that you can read on the Hugging Face "
                "Hub. Check the spelling, or run `hf auth login` if it is private."
            ) from error
        except Exception as error:  # the Hub's client passes on its HTTP library's errors
            if type(error) in (ValueError, *BUGS) or Path(name).expanduser().exists():
                raise
            raise UserError(
                f"{name} is not a folder here, and the Hugging Face Hub did not deliver it "
                f"({cause(error.__cause__ or error)}). Check the name and the connection, or name "
                "a folder that holds the model."
            ) from error


@torch.no_grad()
def try_out(model: Transformer) -> None:
    ids = torch.tensor([[model.config.start_id, model.config.eos_id, model.config.pad_id]])
    model.train()(ids, ids >= 0, ids[None])
    model.eval()


def configuration(name: str) -> Config:
    """So that a run is planned, and perhaps refused, before its weights are downloaded."""
    for family in "bart", "pegasus":  # a bug in model.py shows here, and no file is blamed for it
        try_out(Transformer(replace(demo.CONFIG, family=family)))
    folder = locate(name)
    with loading(name), torch.device("meta"):
        is_ours = convert_weights.is_converted(folder)
        config = Config.load(folder) if is_ours else convert_weights.config_from_hf(folder)
        return Transformer(config).config


def load(name: str) -> Summarizer:
    configuration(name)
    folder = locate(name, weights=True)
    with loading(name):
        summarizer = convert_weights.load(folder)
        try_out(summarizer.model)
        if summarizer.model.config.family == "bart":
            check_byte_level(convert_weights.read_json(folder / "tokenizer.json"))
    return summarizer


def check_byte_level(settings: dict) -> None:
    """Some BARTs have a tokenizer of another kind, which ours would misread without a sign."""
    splitter = settings.get("pre_tokenizer", {})
    if settings and (splitter.get("type") != "ByteLevel" or "normalizer" in settings):
        raise UserError("The tokenizer is not BART's byte-level BPE. Use a model that has that.")
    added = {token["content"] for token in settings.get("added_tokens", [])}
    if unread := sorted(added - {"<s>", "<pad>", "</s>", "<unk>", "<mask>"}):
        note(f"Warning: added tokens, such as {unread[0]!r}, are not read or written as tokens.")


def fingerprint(summarizer: Summarizer) -> str:
    """Tells models apart, wherever they lie. Training moves every tensor, so samples do."""
    tensors = summarizer.model.state_dict().values()
    return digest(tensor.flatten()[:256].numpy().tobytes() for tensor in tensors)
