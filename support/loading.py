"""A folder to a summarizer. Its config is checked first, so that a model can be built from it."""

import json
import pickle
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from ..beam import Search
from ..convert_weights import HF_DEFAULTS, config_from_hf, hf_name, unwrapped, weights_from_hf
from ..model import ACTIVATIONS, Config, Transformer
from .hf_search import search_from_hf
from .hub import ADAPTER, check_fetched, locate
from .leakage import TRAINED_ON
from .messages import UserError, read_versioned, reading
from .saving import FORMAT_VERSION, is_finite
from .settings import choose, names
from .summarizer import Summarizer
from .tokenizer import FILES, load_tokenizer

AGAIN = "Copy or download it again"


def load(name: str | Path) -> Summarizer:
    """The model that a Hub name, an HF folder, a saved folder or a run's folder holds."""
    folder = locate(name)
    config = load_config(folder)
    with torch.device("meta"):  # shapes without memory, since every weight is about to be replaced
        model = Transformer(config)
    with reading(f"A file of the model {name}", AGAIN):
        for file in *weight_files(folder), *(folder / name for name in FILES):
            check_fetched(file)
        weights = read_tensors(folder)
        weights = weights if is_ours(folder) else weights_from_hf(weights, model)
        check_weights(weights, model)
        model.load_state_dict(weights, assign=True)
        tokenizer = load_tokenizer(folder, config.family)
        marks = (folder / TRAINED_ON).read_text().split() if (folder / TRAINED_ON).exists() else []
        summarizer = Summarizer(model.eval(), tokenizer, *load_search(folder, config), set(marks))
    if tokenizer.size > config.vocab_size:
        raise UserError(
            f"The model's tokenizer has {tokenizer.size} ids, and its embedding {config.vocab_size}"
            ". Copy in its own tokenizer, or call resize_token_embeddings in Transformers."
        )
    return summarizer


def read_json(path: Path) -> dict[str, Any]:
    """A file's settings, less those that are null. A missing file has none."""
    settings = dict(json.loads(path.read_bytes())) if path.exists() else {}
    return {key: value for key, value in settings.items() if value is not None}


def is_ours(folder: Path) -> bool:
    return "format_version" in read_json(folder / "config.json")


def load_config(folder: Path) -> Config:
    with reading(path := folder / "config.json", AGAIN):
        if is_ours(folder):
            stored = read_versioned(path, FORMAT_VERSION)
            del stored["format_version"]
            config = Config(**stored)
        else:
            config = config_from_hf(hf_config(folder))
        if config.activation not in ACTIVATIONS:
            raise UserError(f"The model's activation is {config.activation}. Use gelu or relu.")
        for name, value in vars(config).items():
            if not is_possible(name, value, config):
                raise ValueError(f"its {name} is {value!r}")
        return config


def is_possible(name: str, value: Any, config: Config) -> bool:
    if name.endswith("dropout"):
        return 0 <= value < 1
    if name.endswith(("_id", "_bos", "_eos")):
        return type(value) is int and 0 <= value < config.vocab_size
    if Config.__annotations__[name] is int:
        return type(value) is int and value > 0 and (name != "heads" or config.width % value == 0)
    return name != "family" or value in HF_DEFAULTS


def hf_config(folder: Path) -> dict[str, Any]:
    hf, generation = (read_json(folder / f"{x}.json") for x in ("config", "generation_config"))
    if (family := hf.get("model_type")) not in HF_DEFAULTS:
        raise UserError(f"The model's architecture is {family}. Use a BART or a PEGASUS.")
    if any(hf[f"decoder_{x}"] != hf[f"encoder_{x}"] for x in ("attention_heads", "ffn_dim")):
        raise UserError("The model's decoder has other layers than its encoder. Use another model.")
    # HF's search starts with the token that its own settings name. If that is null, with BOS.
    start = "decoder_start_token_id"
    if json.loads((folder / "config.json").read_bytes()).get(start, 0) is None:
        hf[start] = hf.get("bos_token_id", 0)
    named = [generation[key] for key in (start, "bos_token_id") if key in generation]
    return hf | {start: named[0]} if named else hf


def load_search(folder: Path, config: Config) -> tuple[Search, dict[str, Any]]:
    if is_ours(folder):
        saved = json.loads((folder / "search.json").read_bytes())
        search = Search(**{name: saved[name] for name in names(Search)})
        unsupported = dict(saved.get("unsupported", {}))
    else:
        files = "config", "generation_config", "tokenizer_config"
        hf, generation, text = (read_json(folder / f"{name}.json") for name in files)
        search, unsupported = search_from_hf(hf, generation, config)
        longest = min(text.get("model_max_length", inf), config.max_positions)
        search = replace(search, max_source_len=longest)
    for name in "forced_bos", "forced_eos":
        if (token := getattr(search, name)) is not None and not is_possible(name, token, config):
            raise ValueError(f"its {name} is {token!r}")
    try:
        return choose(search, {}), unsupported
    except UserError as error:  # it was not typed, so it is the file that is wrong
        raise ValueError(str(error).removesuffix(" Change it.")) from error


def weight_files(folder: Path) -> list[Path]:
    for name in "model.safetensors", "pytorch_model.bin":
        if (folder / name).exists():
            return [folder / name]
        if shards := read_json(folder / f"{name}.index.json").get("weight_map"):
            return [folder / shard for shard in sorted(set(shards.values()))]
    raise UserError(f"{folder} has no model.safetensors or pytorch_model.bin. Copy the weights in.")


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Every tensor in a folder: safetensors or pickles, in one file or in shards."""
    tensors: dict[str, Tensor] = {}
    for file in weight_files(folder):
        if file.suffix == ".safetensors":  # not mapped, because Windows could not then replace it
            tensors |= load_file(file, backend="pread")
            continue
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)  # it may not run code
        except pickle.UnpicklingError as error:
            problem = "holds more than weights, or is damaged"
            raise UserError(f"{file} {problem}. Use safetensors.") from error
        tensors |= saved.get("state_dict", saved)  # Lightning keeps them there
    if any(".lora_" in name for name in tensors):
        raise UserError(ADAPTER)
    if len(set(map(unwrapped, tensors))) < len(tensors):
        raise UserError(f"{folder} holds the tensors of several models. Save the one to use alone.")
    return tensors


def check_weights(weights: dict[str, Tensor], model: Transformer) -> None:
    remedy = "Use a whole summarization checkpoint, whose embeddings and output head are tied."
    if missing := sorted(model.state_dict().keys() - weights.keys()):
        name = hf_name(missing[0], model.config.family)
        raise UserError(f"The model's tensor {name} is missing. {remedy}")
    if unknown := sorted(weights.keys() - model.state_dict().keys()):
        raise UserError(f"The model's tensor {unknown[0]} is unknown. {remedy}")
    if not is_finite(weights):
        raise UserError("Some of the model's weights are NaN or infinite. Use an earlier save.")
