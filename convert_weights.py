"""Hugging Face (HF) checkpoints of BART and PEGASUS to our model, and back. No weight changes.

    python convert_weights.py facebook/bart-large models/bart-large
    python convert_weights.py runs/xsum-rteafor-1a2b3c4d exported --to-hf

A checkpoint holds a config, which is the model's settings, and its tensors. Ours and HF's hold the
same values under other names, so each direction is a walk over the same tables of names. Training
needs only `load`, which comes first. The tables come after it and `export`.
"""

if not __package__:  # as a script, this file finds the others through rteafor.py
    __package__ = "rteafor"

import json
import os
import pickle
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from .beam import Search
from .model import ACTIVATIONS, Config, Transformer, sinusoids
from .support.files import (
    ADAPTER,
    Json,
    as_json,
    check_fetched,
    locate,
    read_json,
    read_versioned,
    recover_and_list,
    unfinished_run,
)
from .support.flags import Parser, path_name
from .support.hf_search import search_from_hf, search_to_hf
from .support.leakage import TRAINED_ON
from .support.messages import UserError, as_command, notice, reading, suppress_notices
from .support.model_card import model_card
from .support.settings import OutOfLimits, choose, names, pick
from .support.summarizer import MODEL_FORMAT, Summarizer, random_model
from .support.tokenizer import FILES, BartTokenizer, load_tokenizer
from .support.weights import is_finite, loose_tensors, put_into

# ---- Reading a checkpoint, in HF's format or in ours. --------------------------------------------

AGAIN = "Copy or download it again"
EXPORT_FORMAT = "rteafor_format_version"  # in the config of an export


def load(name: str | Path, mapped: bool = False) -> Summarizer:
    """The model that a Hub name, an HF folder, a saved folder or a run's folder holds.

    `mapped` is quicker, since it leaves the weights in their file, which must then stay as it is.
    """
    folder = locate(name)
    config = load_config(folder)
    with torch.device("meta"):  # shapes without memory, since every weight is about to be replaced
        model = Transformer(config)
    if added_names(model) or loose_tensors(model):  # the checkpoint may have no values for those
        model = random_model(config, seed=0)
    with reading(f"A file of the model {name}", AGAIN):
        for file in weight_files(folder) + [folder / name for name in FILES]:
            check_fetched(file)
        fresh = load_weights(folder, model, mapped)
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
    if fresh:
        notice(f"{name} has no {', '.join(fresh)}. A new run starts them as model.py does.")
    run = folder.parent if folder.name == "model" else None
    return Summarizer(model.eval(), tokenizer, search, unsupported, learned, fresh, run)


def config_of(name: str | Path) -> Config:
    """A model's config alone, so that a run can be refused before any weights are downloaded."""
    return load_config(locate(name, weights=False))


def load_weights(folder: Path, model: Transformer, mapped: bool) -> list[str]:
    """Returns the names of the added tensors that the checkpoint lacks."""
    weights = read_tensors(folder, mapped)
    if not is_our_format(folder):
        weights = weights_from_hf(weights, model)
    check_weights(weights, model)
    lacking = put_into(model, weights)
    if not is_finite(model):
        raise UserError("Some of the model's weights are NaN or infinite. Use an earlier save.")
    return lacking


def load_learned(folder: Path) -> set[str]:
    """The hashes of the rows that the model has learned, if it was trained here."""
    path = folder / TRAINED_ON
    hashes = set(path.read_text().split()) if path.exists() else set()
    config = read_json(folder / "config.json")
    version = config.get("format_version") or config.get(EXPORT_FORMAT, 0)
    if version < MODEL_FORMAT and (hashes or version == 1):
        from .extras.old_formats import learned_by_old_model

        return learned_by_old_model(folder, hashes)
    return hashes


def is_our_format(folder: Path) -> bool:
    return "format_version" in read_json(folder / "config.json")


def load_config(folder: Path) -> Config:
    path = folder / "config.json"
    with reading(path, AGAIN):
        if is_our_format(folder):
            stored = read_versioned(path, MODEL_FORMAT)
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
    start = "decoder_start_token_id"
    if generation.get(start) is not None:
        hf[start] = generation[start]
    elif generation.get("bos_token_id") is not None:
        hf[start] = generation["bos_token_id"]
    elif start in hf and hf[start] is None:
        hf[start] = hf.get("bos_token_id") or 0
    return hf


def load_search(folder: Path, config: Config) -> tuple[Search, Json]:
    """The model's own search, and those of its settings that our search lacks."""
    if is_our_format(folder):
        saved = json.loads((folder / "search.json").read_bytes())
        search = Search(**{name: saved[name] for name in names(Search)})
        unsupported = dict(saved.get("unsupported", {}))
    else:
        search, unsupported = search_from_hf(folder, config)

    for name in "forced_bos", "forced_eos":
        token = getattr(search, name)
        if token is not None and not is_possible(name, token, config):
            raise ValueError(f"its {name} is {token!r}")
    try:
        return choose(search, {}), unsupported
    except OutOfLimits as error:  # nobody typed this value, so it is the file that is damaged
        raise ValueError(error.problem) from error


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


def read_tensors(folder: Path, mapped: bool = False) -> dict[str, Tensor]:
    """Every tensor in a folder: safetensors or pickles, in one file or in shards."""
    tensors: dict[str, Tensor] = {}
    for file in weight_files(folder):
        if file.suffix == ".safetensors":
            can_map = mapped and os.name != "nt"  # on Windows, nobody could then replace the file
            tensors |= load_file(file, backend="mmap" if can_map else "pread")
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


def check_sizes(weights: dict[str, Tensor], model: Transformer) -> None:
    def depth(names: Iterable[str], stack: str) -> int:
        found = (re.match(rf"{stack}\.layers\.(\d+)", name) for name in names)
        return len({layer[1] for layer in found if layer})

    ours = model.state_dict()
    sizes: dict[str, tuple[object, object]] = {}  # the checkpoint's, and the model's
    for stack in "encoder", "decoder":
        sizes[f"the number of {stack} layers"] = depth(weights, stack), depth(ours, stack)
    for name in pick(weights, ours):
        sizes[f"the shape of {name}"] = tuple(weights[name].shape), tuple(ours[name].shape)
    for what, (stored, wanted) in sizes.items():
        if stored != wanted:
            raise UserError(
                f"The model's tensors do not fit its config: {what} is {stored}, and should be "
                f"{wanted}. Use the config.json, and the model.py, that they were saved with."
            )


def check_weights(weights: dict[str, Tensor], model: Transformer) -> None:
    check_sizes(weights, model)
    remedy = "Use a whole summarization checkpoint."
    if missing := sorted(model.state_dict().keys() - weights.keys() - set(added_names(model))):
        name = hf_name(missing[0], model.config.family)
        raise UserError(f"The model's tensor {name} is missing. {remedy}")
    if unknown := sorted(weights.keys() - model.state_dict().keys()):
        edited = "If an edit of model.py added it, load it with that model.py."
        raise UserError(f"The model's tensor {unknown[0]} is unknown. {edited} Or else: {remedy}")


# ---- Writing one in HF's format. `Summarizer.save` writes ours. ----------------------------------


def export(summarizer: Summarizer, folder: str | Path) -> None:
    """Write a new folder on which Transformers' bare `generate()` gives our summaries."""
    folder = Path(folder).expanduser().resolve()
    if recover_and_list(folder):
        raise UserError(f"{folder} is not empty. Name a new folder.")
    if added := added_names(summarizer.model):
        remedy = "Keep it in our format, or take that out of model.py."
        raise UserError(f"Transformers has no place for {added[0]}, and would drop it. {remedy}")
    config, search, tokenizer = summarizer.model.config, summarizer.search, summarizer.tokenizer
    tokenizer_config = {
        "tokenizer_class": f"{config.family.title()}Tokenizer",
        "model_max_length": search.max_source_len,
        "split_special_tokens": True,  # a "</s>" in an article stays text
    }
    if isinstance(tokenizer, BartTokenizer):
        tokenizer_config["add_prefix_space"] = tokenizer.bpe.pre_tokenizer.add_prefix_space
    ours = {"forced_eos_token_id": search.forced_eos, EXPORT_FORMAT: MODEL_FORMAT}
    json_files = {
        "config": config_to_hf(config) | ours,
        "generation_config": search_to_hf(search, config) | summarizer.unsupported,
        "tokenizer_config": tokenizer_config,
    }
    files = {f"{name}.json": as_json(content) for name, content in json_files.items()}
    if summarizer.run and is_as_its_run_left_it(summarizer, summarizer.run):
        files |= model_card(summarizer.run)
    summarizer.write(folder, weights_to_hf(summarizer.model), files)


def is_as_its_run_left_it(summarizer: Summarizer, run: Path) -> bool:
    """Otherwise the run's settings and scores would not be true of it."""
    try:
        with suppress_notices():
            stored = load(run / "model", mapped=True)
    except UserError:
        return False
    ours = summarizer.model.state_dict()
    theirs = stored.model.state_dict()
    is_alike = ours.keys() == theirs.keys() and summarizer.model.config == stored.model.config
    if not is_alike or summarizer.search != stored.search:
        return False
    return all(torch.equal(ours[name].cpu(), theirs[name]) for name in ours)


# ---- The config's names. Ours is on the left, and HF's on the right. -----------------------------

CONFIG_NAMES = {
    "family": "model_type",
    "vocab_size": "vocab_size",
    "max_positions": "max_position_embeddings",
    "width": "d_model",
    "heads": "encoder_attention_heads",
    "ff_width": "encoder_ffn_dim",
    "encoder_layers": "encoder_layers",
    "decoder_layers": "decoder_layers",
    "activation": "activation_function",
    "scale_embedding": "scale_embedding",
    "dropout": "dropout",
    "attention_dropout": "attention_dropout",
    "activation_dropout": "activation_dropout",
    "pad_id": "pad_token_id",
    "eos_id": "eos_token_id",
    "start_id": "decoder_start_token_id",
}
# What HF assumes where an older config is silent.
HF_DEFAULTS = {
    "bart": {"scale_embedding": False, "decoder_start_token_id": 2},
    "pegasus": {"scale_embedding": False, "decoder_start_token_id": 0},
}


def config_from_hf(hf: dict[str, Any]) -> Config:
    hf = HF_DEFAULTS[hf["model_type"]] | hf
    return Config(**{ours: hf[theirs] for ours, theirs in CONFIG_NAMES.items()})


def config_to_hf(config: Config) -> dict[str, Any]:
    hf = {theirs: getattr(config, ours) for ours, theirs in CONFIG_NAMES.items()}
    hf["architectures"] = [f"{config.family.title()}ForConditionalGeneration"]
    # HF lets the decoder's sizes differ from the encoder's. In BART and PEGASUS they do not.
    hf["decoder_attention_heads"] = config.heads
    hf["decoder_ffn_dim"] = config.ff_width
    # Transformers no longer reads these two, but CTranslate2's converter does.
    hf["normalize_before"] = config.family == "pegasus"
    hf["normalize_embedding"] = config.family == "bart"
    return hf


# ---- The tensors' names. -------------------------------------------------------------------------

# A name is translated one part at a time:
# decoder.layers.0.cross_attention.query.bias is HF's decoder.layers.0.encoder_attn.q_proj.bias.
TENSOR_NAMES = {
    "positions": "embed_positions.weight",
    "self_attention": "self_attn",
    "self_norm": "self_attn_layer_norm",
    "cross_attention": "encoder_attn",
    "cross_norm": "encoder_attn_layer_norm",
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
    "out": "out_proj",
    "up": "fc1",
    "down": "fc2",
    "ff_norm": "final_layer_norm",
}
# Our names for all the tensors that BART and PEGASUS have. Any other is one that you have added.
STANDARD_NAME = re.compile(
    r"""(encoder|decoder)\.positions
      | ( head
        | (encoder|decoder)\.norm
        | (encoder|decoder)\.layers\.\d+\.(self_attention\.(query|key|value|out)|self_norm)
        | (encoder|decoder)\.layers\.\d+\.(up|down|ff_norm)
        | decoder\.layers\.\d+\.(cross_attention\.(query|key|value|out)|cross_norm)
        )\.(weight|bias)""",
    re.VERBOSE,
)
# One matrix embeds the source, embeds the target and predicts. HF may store it under any of these.
EMBEDDING_NAMES = ["shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head"]
# Where a tensor's real name starts, after any wrapper's prefix such as "module.model.".
NAME_START = re.compile(r"\b(encoder\.|decoder\.|shared\.|lm_head\.|final_logits_bias)")


def hf_name(name: str, family: str) -> str:
    """HF's name for one of our tensors, without the "model." that only some checkpoints have."""
    if name == "head.weight":
        return "shared.weight"
    if name == "head.bias":
        return "final_logits_bias"
    norm = "layernorm_embedding" if family == "bart" else "layer_norm"
    parts = TENSOR_NAMES | {"norm": norm}
    return ".".join(parts.get(part, part) for part in name.split("."))


def added_names(model: Transformer) -> list[str]:
    """Those of the tensors that an edit of model.py has added."""
    tensors = model.state_dict() | dict(model.named_buffers())
    return [name for name in tensors if not STANDARD_NAME.fullmatch(name)]


def unwrapped(name: str) -> str:
    """Strip the prefixes that wrappers such as DDP add, and the "_orig_mod." of torch.compile.

    module.model.decoder._orig_mod.layers.0.fc1.bias   ->   decoder.layers.0.fc1.bias
    """
    name = name.replace("_orig_mod.", "")
    start = NAME_START.search(name)
    return name[start.start() :] if start else name


def weights_from_hf(tensors: dict[str, Tensor], model: Transformer) -> dict[str, Tensor]:
    """A state dict for the model, from HF's tensors.

    A tensor that the model has no place for keeps HF's name, so that the caller can refuse it.
    """
    config = model.config
    hf = {unwrapped(name): x for name, x in tensors.items()}

    # Keep one copy of the embedding.
    copies = [f"{name}.weight" for name in EMBEDDING_NAMES if f"{name}.weight" in hf]
    if copies:
        hf["shared.weight"] = hf.pop(copies[0])
    for name in copies[1:]:
        if not torch.equal(hf.pop(name).nan_to_num(), hf["shared.weight"].nan_to_num()):
            raise UserError(
                f"The model's {name} differs from its {copies[0]}, but we have one matrix for "
                "both. Use a checkpoint whose embeddings and output head were tied in training."
            )

    # A checkpoint may leave out what is never trained: the logits' bias, and PEGASUS's positions.
    bias = hf.get("final_logits_bias", torch.zeros(config.vocab_size))
    hf["final_logits_bias"] = bias.flatten()  # HF's is (1, V)
    for stack in "encoder", "decoder":
        hf.pop(f"{stack}.version", None)  # a leftover from fairseq, where BART was made
        if config.family == "pegasus":
            table = sinusoids(config.max_positions, config.width)
            hf.setdefault(f"{stack}.embed_positions.weight", table)

    our_names = {hf_name(name, config.family): name for name in model.state_dict()}
    return {our_names.get(name, name): x.float().contiguous() for name, x in hf.items()}


def weights_to_hf(model: Transformer) -> dict[str, Tensor]:
    family = model.config.family
    hf = {f"model.{hf_name(name, family)}": x for name, x in model.state_dict().items()}
    hf["final_logits_bias"] = hf.pop("model.final_logits_bias")[None]  # HF's is (1, V)
    return hf


# ---- The command. --------------------------------------------------------------------------------


@as_command()
def main(argv: list[str] | None = None) -> None:
    parser = Parser(description="Convert a BART or PEGASUS checkpoint to our format, or back.")
    parser.add_argument("source", type=path_name, help="a Hub name, or a model's or run's folder")
    parser.add_argument("dest", type=path_name, help="the folder to write: a new or empty one")
    parser.add_argument("--to-hf", action="store_true", help="write Hugging Face's format")
    flags = parser.typed(argv)

    folder = Path(flags["dest"]).expanduser()
    if recover_and_list(folder):
        raise UserError(f"{folder} is not empty, and is never overwritten. Name a new folder.")
    summarizer = load(flags["source"], mapped=True)
    if flags["to_hf"]:
        export(summarizer, folder)
    else:
        summarizer.save(folder)
    print(folder)


if __name__ == "__main__":
    main()
