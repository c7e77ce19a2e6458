"""Hugging Face (HF) checkpoints of BART and PEGASUS to our model, and back. No weight changes.

    python convert_weights.py facebook/bart-large models/bart-large
    python convert_weights.py runs/xsum-rteafor-1a2b3c4d exported --to-hf

A checkpoint holds a config, which is the model's settings, its tensors, and the settings of its
search. Ours and HF's hold the same values under other names, so each direction is a walk over the
same tables of names. Those tables come first. Training needs only `load`, which comes after them.
"""

import signal

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C quietly ends the slow import of torch

import json
import os
import pickle
import re
import textwrap
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from rteafor.beam import Search
from rteafor.data import DATASETS
from rteafor.model import ACTIVATIONS, Config, Transformer, sinusoids
from rteafor.support.files import (
    ADAPTER,
    HUB_NAME,
    Json,
    as_json,
    check_fetched,
    contents,
    locate,
    read_json,
    read_versioned,
    unfinished_run,
)
from rteafor.support.flags import MACHINE_FLAGS, OPTION_FLAGS, Parser, path_name, spelled
from rteafor.support.leakage import TRAINED_ON
from rteafor.support.messages import UserError, as_command, notice, reading
from rteafor.support.scores import labelled, score_table
from rteafor.support.settings import choose, names, omit, pick
from rteafor.support.summarizer import MODEL_FORMAT, Summarizer, is_finite, random_model
from rteafor.support.tokenizer import FILES, BartTokenizer, load_tokenizer

# ---- The config. Ours is on the left, and HF's on the right. -------------------------------------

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


# ---- The tensors. --------------------------------------------------------------------------------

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

    # Keep one copy of the embedding. A copy that differs from it stays, and will be refused.
    copies = [f"{name}.weight" for name in EMBEDDING_NAMES if f"{name}.weight" in hf]
    if copies:
        hf["shared.weight"] = hf.pop(copies[0])
    for name in copies[1:]:
        if torch.equal(hf[name], hf["shared.weight"]):
            del hf[name]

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


# ---- The search's settings. ----------------------------------------------------------------------

SEARCH_NAMES = {
    "beam_size": "num_beams",
    "min_len": "min_length",
    "max_len": "max_length",
    "length_penalty": "length_penalty",
    "no_repeat_ngram": "no_repeat_ngram_size",
    "early_stopping": "early_stopping",
    "forced_bos": "forced_bos_token_id",
    "forced_eos": "forced_eos_token_id",
}
# What `generate()` does where a checkpoint is silent. But its 20 tokens would cut any summary, so
# the longest length is then our own default.
HF_SEARCH: Json = {"num_beams": 1, "no_repeat_ngram_size": 0}
# Those that our search lacks, with the value at which each does nothing.
LACKED = {
    "do_sample": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "bad_words_ids": None,
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": None,
    "exponential_decay_length_penalty": None,
    "num_beam_groups": 1,
}
# Those that we apply, and those that have no effect on the best summary unless HF samples.
KNOWN = [
    *SEARCH_NAMES.values(),
    *["min_new_tokens", "max_new_tokens", "force_bos_token_to_be_generated"],
    *["decoder_start_token_id", "bos_token_id", "pad_token_id"],
    *["temperature", "top_k", "top_p", "typical_p", "num_return_sequences"],
    *["use_cache", "cache_implementation", "return_dict_in_generate"],
    *["_from_model_config", "transformers_version"],
]


def search_from_hf(hf_config: Json, generation: Json, config: Config) -> tuple[Search, Json]:
    """A checkpoint's own search, and those of its settings that ours cannot follow."""
    hf = settings_in_force(hf_config, generation)
    settings = {ours: hf[theirs] for ours, theirs in SEARCH_NAMES.items() if theirs in hf}
    settings["early_stopping"] = hf.get("early_stopping") is True  # HF's may also be "never"
    unsupported = {key: value for key, value in hf.items() if not can_follow(key, value, config)}
    return Search(**settings), unsupported


def settings_in_force(hf_config: Json, generation: Json) -> Json:
    if not generation:  # they used to stand in config.json
        generation = {key: hf_config[key] for key in (*KNOWN, *LACKED) if key in hf_config}
        generation["_from_model_config"] = True
    hf = HF_SEARCH | generation
    for end in "min", "max":
        if f"{end}_new_tokens" in hf:  # these leave out the start token
            hf[f"{end}_length"] = hf[f"{end}_new_tokens"] + 1
    if hf.get("min_length", 0) > hf.get("max_length", inf):
        hf["min_length"] = hf["max_length"]
    if hf.get("force_bos_token_to_be_generated") and hf.get("_from_model_config"):
        hf["forced_bos_token_id"] = hf_config.get("bos_token_id", 0)
    return hf


def can_follow(key: str, value: object, config: Config) -> bool:
    """Whether our search either applies this setting, or loses nothing by leaving it out."""
    if value == "never":  # a third kind of early_stopping
        return False
    if not value or key in KNOWN or key.startswith("output_"):
        return True
    harmless = config.eos_id if key == "eos_token_id" else LACKED.get(key)
    return value in (harmless, [harmless])  # an id may be given as a list of ids


def search_to_hf(search: Search, config: Config) -> Json:
    hf = {theirs: getattr(search, ours) for ours, theirs in SEARCH_NAMES.items()}
    hf |= {"pad_token_id": config.pad_id, "eos_token_id": config.eos_id}
    return hf | {"decoder_start_token_id": config.start_id}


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
    if added_names(model):  # the checkpoint may lack those, so they need values of their own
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
    return model.load_state_dict(weights, strict=False, assign=True).missing_keys


def load_learned(folder: Path) -> set[str]:
    """The hashes of the rows that the model has learned, if it was trained here."""
    path = folder / TRAINED_ON
    hashes = set(path.read_text().split()) if path.exists() else set()
    config = read_json(folder / "config.json")
    version = config.get("format_version") or config.get(EXPORT_FORMAT, 0)
    if version < MODEL_FORMAT and (hashes or version == 1):
        from rteafor.extras.old_formats import learned_by_old_model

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
    if is_our_format(folder):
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


def check_weights(weights: dict[str, Tensor], model: Transformer) -> None:
    remedy = "Use a whole summarization checkpoint, whose embeddings and output head are tied."
    if missing := sorted(model.state_dict().keys() - weights.keys() - set(added_names(model))):
        name = hf_name(missing[0], model.config.family)
        raise UserError(f"The model's tensor {name} is missing. {remedy}")
    if unknown := sorted(weights.keys() - model.state_dict().keys()):
        edited = "If an edit of model.py added it, load it with that model.py."
        raise UserError(f"The model's tensor {unknown[0]} is unknown. {edited} Or else: {remedy}")
    if not is_finite(weights):
        raise UserError("Some of the model's weights are NaN or infinite. Use an earlier save.")


# ---- Writing one in HF's format. `Summarizer.save` writes ours. ----------------------------------


def export(summarizer: Summarizer, folder: str | Path) -> None:
    """Write a new folder on which Transformers' bare `generate()` gives our summaries."""
    folder = Path(folder).expanduser().resolve()
    if contents(folder):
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
    card = model_card(summarizer.run) if summarizer.run else ""
    if card:
        files["README.md"] = card.encode()
    summarizer.write(folder, weights_to_hf(summarizer.model), files)


def model_card(run: Path) -> str:
    """The README.md that the Hub shows, from a run's records. It has no texts and no paths."""
    from huggingface_hub import ModelCard, ModelCardData, try_to_load_from_cache

    record = read_json(run / "run.json")
    if record.get("command") != "train":
        return ""
    used = record["settings"] | {"steps": record.get("updates") or record["settings"]["steps"]}
    start = used["model"]
    dataset = used["dataset"]
    about = ModelCardData(library_name="transformers", pipeline_tag="summarization")
    if HUB_NAME.fullmatch(start) and try_to_load_from_cache(start, "config.json"):
        about.base_model = start
    if dataset in DATASETS:
        about.datasets = [DATASETS[dataset][0].partition(":")[0]]

    numbers = {name: x for name, x in used.items() if isinstance(x, int | float)}
    numbers = omit([*OPTION_FLAGS, *MACHINE_FLAGS], numbers) | pick(["method", "augment"], used)
    parts = [
        f"---\n{about.to_yaml()}\n---",
        f"# {Path(start).name}, trained on {Path(dataset).name}",
        f"The code of R-TeaFor trained it from {about.base_model or Path(start).name}, with:",
        f"    {' '.join(spelled(numbers))}",
    ]
    if scores := read_json(run / "metrics.json"):
        rows = f"the first {used['limit']} rows of the" if used.get("limit") else "the"
        parts.append(f"It scores as follows on {rows} {used['split']} split.")
        parts.append(textwrap.indent(score_table(labelled("this model", scores)), "    "))
    if unfinished := unfinished_run(run / "model"):
        parts.append(str(unfinished))
    return str(ModelCard("\n\n".join(parts) + "\n"))


@as_command()
def main(argv: list[str] | None = None) -> None:
    parser = Parser(description="Convert a BART or PEGASUS checkpoint to our format, or back.")
    parser.add_argument("source", type=path_name, help="a Hub name, or a model's or run's folder")
    parser.add_argument("dest", type=path_name, help="the folder to write: a new or empty one")
    parser.add_argument("--to-hf", action="store_true", help="write Hugging Face's format")
    flags = parser.typed(argv)

    folder = Path(flags["dest"]).expanduser()
    if contents(folder):
        raise UserError(f"{folder} is not empty, and is never overwritten. Name a new folder.")
    summarizer = load(flags["source"], mapped=True)
    if flags["to_hf"]:
        export(summarizer, folder)
    else:
        summarizer.save(folder)
    print(folder)


if __name__ == "__main__":
    main()
