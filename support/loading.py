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
from .messages import UserError, notice, reading
from .saving import FORMAT_VERSION, is_finite
from .settings import choose, names
from .stored import Json, read_json, read_versioned
from .summarizer import Summarizer
from .tokenizer import FILES, load_tokenizer
from .unfinished import unfinished_run

AGAIN = "Copy or download it again"


def load(name: str | Path) -> Summarizer:
    """The model that a Hub name, an HF folder, a saved folder or a run's folder holds."""
    folder = locate(name)
    config = load_config(folder)
    with torch.device("meta"):  # shapes without memory, since every weight is about to be replaced
        model = Transformer(config)
    with reading(f"A file of the model {name}", AGAIN):
        for file in weight_files(folder) + [folder / name for name in FILES]:
            check_fetched(file)
        load_weights(folder, model)
        tokenizer = load_tokenizer(folder, config.family)
        search, unsupported = load_search(folder, config)
        learned = load_learned(folder)
    if tokenizer.size > config.vocab_size:
        raise UserError(
            f"The model's tokenizer has {tokenizer.size} ids, and its embedding {config.vocab_size}"
            ". Copy in its own tokenizer, or call resize_token_embeddings in Transformers."
        )
    if unfinished := unfinished_run(folder):
        notice(str(unfinished))
    return Summarizer(model.eval(), tokenizer, search, unsupported, learned)


def load_weights(folder: Path, model: Transformer) -> None:
    weights = read_tensors(folder)
    if not is_ours(folder):
        weights = weights_from_hf(weights, model)
    check_weights(weights, model)
    model.load_state_dict(weights, assign=True)


def load_learned(folder: Path) -> set[str]:
    """The hashes of the rows that the model has learned, if it was trained here."""
    path = folder / TRAINED_ON
    return set(path.read_text().split()) if path.exists() else set()


def is_ours(folder: Path) -> bool:
    return "format_version" in read_json(folder / "config.json")


def load_config(folder: Path) -> Config:
    path = folder / "config.json"
    with reading(path, AGAIN):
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
    if name == "heads":
        return type(value) is int and value > 0 and config.width % value == 0
    if name == "family":
        return value in HF_DEFAULTS
    if Config.__annotations__[name] is int:
        return type(value) is int and value > 0
    return True


def hf_config(folder: Path) -> Json:
    hf = read_json(folder / "config.json")
    family = hf.get("model_type")
    if family not in HF_DEFAULTS:
        raise UserError(f"The model's architecture is {family}. Use a BART or a PEGASUS.")
    if any(hf[f"decoder_{x}"] != hf[f"encoder_{x}"] for x in ("attention_heads", "ffn_dim")):
        raise UserError("The model's decoder has other layers than its encoder. Use another model.")

    # HF's search starts with the token that generation_config.json names, else with that file's
    # BOS, else with the token that config.json names. If that one is null, it starts with BOS.
    generation = read_json(folder / "generation_config.json")
    with_nulls = json.loads((folder / "config.json").read_bytes())
    start = "decoder_start_token_id"
    if start in generation:
        hf[start] = generation[start]
    elif "bos_token_id" in generation:
        hf[start] = generation["bos_token_id"]
    elif start in with_nulls and with_nulls[start] is None:
        hf[start] = hf.get("bos_token_id", 0)
    return hf


def load_search(folder: Path, config: Config) -> tuple[Search, Json]:
    """The model's own search, and those of its settings that our search lacks."""
    if is_ours(folder):
        saved = json.loads((folder / "search.json").read_bytes())
        search = Search(**{name: saved[name] for name in names(Search)})
        unsupported = dict(saved.get("unsupported", {}))
    else:
        hf = read_json(folder / "config.json")
        generation = read_json(folder / "generation_config.json")
        search, unsupported = search_from_hf(hf, generation, config)
        stated = read_json(folder / "tokenizer_config.json").get("model_max_length", inf)
        search = replace(search, max_source_len=min(stated, config.max_positions))

    for name in "forced_bos", "forced_eos":
        token = getattr(search, name)
        if token is not None and not is_possible(name, token, config):
            raise ValueError(f"its {name} is {token!r}")
    try:
        return choose(search, {}), unsupported
    except UserError as error:  # nobody typed this value, so it is the file that is damaged
        raise ValueError(str(error).removesuffix(" Change it.")) from error


def weight_files(folder: Path) -> list[Path]:
    for name in "model.safetensors", "pytorch_model.bin":
        if (folder / name).exists():
            return [folder / name]
        if shards := read_json(folder / f"{name}.index.json").get("weight_map"):
            return [folder / shard for shard in sorted(set(shards.values()))]
    raise UserError(
        f"{folder} has no model.safetensors or pytorch_model.bin. Copy the weights in. A state "
        "dict from torch.save must be named pytorch_model.bin."
    )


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
