"""From whatever --model names to a model with its tokenizer and its search settings."""

import hashlib
import json
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from .console import UserError, cause, is_out_of_memory, note
from .core import Transformer, beam, convert_weights, data
from .storage import staged

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
SMALL_FILES = ["*.json", "merges.txt", "spiece.model"]


class Summarizer(NamedTuple):
    model: Transformer
    tokenizer: data.Tokenizer
    search: beam.Search

    @property
    def mask_id(self) -> int:
        """bart-large-cnn and -xsum have no row for <mask>. No text is ever encoded as <unk>."""
        has_row = self.tokenizer.mask_id < self.model.config.vocab_size
        return self.tokenizer.mask_id if has_row else self.tokenizer.unk_id

    @property
    def unmasked(self) -> list[int]:
        return [*self.tokenizer.bos, self.tokenizer.pad_id]

    def save(self, folder: Path, **notes: dict[str, float]) -> None:
        with staged(folder) as stage:
            self.model.save(stage)
            self.tokenizer.save(stage)
            for name, values in {"search": asdict(self.search), **notes}.items():
                (stage / f"{name}.json").write_text(json.dumps(values, indent=2))

    def fingerprint(self) -> str:
        """Tells models apart, wherever they lie. Training moves every tensor, so samples do."""
        digest = hashlib.sha256()
        for tensor in self.model.state_dict().values():
            digest.update(tensor.flatten()[:256].numpy().tobytes())
        return digest.hexdigest()[:16]


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Explain a checkpoint that cannot be used."""
    try:
        yield
    except Exception as error:  # the tokenizers library raises nothing more specific
        if isinstance(error, UserError | PermissionError) or is_out_of_memory(error):
            raise
        if type(error) is ValueError:  # one of ours, which ends with its remedy
            problem = f"{cause(error)}."
        elif isinstance(error, pickle.UnpicklingError):
            problem = "its pickle holds more than weights, or is damaged. Use safetensors."
        else:
            detail = f"no {error} in its settings" if type(error) is KeyError else cause(error)
            problem = f"a file is missing or damaged ({detail}). Copy or download it again."
        raise UserError(f"Cannot load the model {name}: {problem}") from error


def download(name: str, weights: str = "") -> Path:
    """The model's folder in the Hub's cache. Unless weights are named, only its configuration."""
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    try:
        if not weights:
            return Path(hf_hub_download(name, "config.json")).parent
        return Path(snapshot_download(name, allow_patterns=[*SMALL_FILES, weights]))
    except errors.RepositoryNotFoundError as error:
        raise UserError(
            f"{name} is neither a folder nor a model that you can read on the Hugging Face Hub. "
            "Check the spelling, or run `hf auth login` if it is private."
        ) from error
    except Exception as error:  # the Hub's client passes on its HTTP library's errors
        raise UserError(
            f"{name} is not a folder here, and the Hugging Face Hub did not deliver it "
            f"({cause(error.__cause__ or error)}). Check the name and the connection, or name a "
            "folder that holds the model."
        ) from error


def is_converted(folder: Path) -> bool:
    return "format_version" in convert_weights.read_json(folder / "config.json")


def locate(name: str) -> Path:
    """The model's folder, with its configuration checked. A Hub model's weights can wait."""
    folder = Path(name).expanduser()
    if (folder / "run.json").exists():
        folder /= "model"
        if not (folder / "config.json").exists():
            raise UserError(f"The run {name} has saved no model. Name one that has been trained.")
    elif not folder.exists():
        if not HUB_NAME.fullmatch(name):
            raise UserError(
                f"No folder {name}. Name one, or a Hub model such as facebook/bart-base."
            )
        folder = download(name)
    if not (folder / "config.json").exists():
        raise UserError(f"{name} is not a model. Name the folder that holds its config.json.")
    with reading(name):
        if not is_converted(folder):
            convert_weights.config_from_hf(folder)
    return folder


def load(name: str) -> Summarizer:
    """Conversion is only renaming, so an HF checkpoint is converted as it is read."""
    folder = locate(name)
    if not Path(name).expanduser().exists():
        folder = download(name, "model*.safetensors")
        if not any(folder.glob("model*.safetensors")):
            folder = download(name, "pytorch_model*.bin")
    with reading(name):
        if is_converted(folder):
            model = Transformer.load(folder)
            search = beam.Search(**json.loads((folder / "search.json").read_bytes()))
        else:
            model = convert_weights.model_from_hf(folder)
            search = convert_weights.search_from_hf(folder, model.config)
        family = model.config.family
        files = ["spiece.model"] if family == "pegasus" else ["tokenizer.json", "vocab.json"]
        if not any((folder / file).exists() for file in files):
            raise ValueError(f"it has no {files[0]}. Copy in that of the model it was trained from")
        if family == "bart":
            check_byte_level(convert_weights.read_json(folder / "tokenizer.json"))
        return Summarizer(model, data.load_tokenizer(folder, family), search)


def check_byte_level(settings: dict[str, Any]) -> None:
    """Some BARTs have a tokenizer of another kind, which ours would misread without a sign."""
    splitter = settings.get("pre_tokenizer", {})
    if settings and (splitter.get("type") != "ByteLevel" or "normalizer" in settings):
        raise ValueError("its tokenizer is not BART's byte-level BPE. Use a model that has that")
    added = {token["content"] for token in settings.get("added_tokens", [])}
    if unread := sorted(added - {"<s>", "<pad>", "</s>", "<unk>", "<mask>"}):
        note(f"Warning: added tokens, such as {unread[0]!r}, are not read or written as tokens.")
