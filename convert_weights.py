"""Hugging Face (HF) checkpoints of BART and PEGASUS to ours, and back. No weight changes.

    python convert_weights.py facebook/bart-large models/bart-large
    python convert_weights.py runs/xsum-rteafor-1a2b3c4d exported --to-hf

A checkpoint is a folder with a model's settings and its tensors. Ours and HF's hold the same
values under other names, so each direction is a walk over the same tables of names.
"""

from __future__ import annotations

if __name__ == "__main__":  # the command line, which calls what follows as any script would
    from app import convert_main

    convert_main()
    raise SystemExit

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from warnings import warn

import torch
from safetensors.torch import save_file
from torch import Tensor

if TYPE_CHECKING or not __package__:
    from beam import Search, Summarizer, check_number
    from data import BartTokenizer, Tokenizer, as_pairs, learn_tokenizer, load_tokenizer
    from model import ACTIVATIONS, Config, Transformer, contents, read_weights, staged
else:  # installed as a package
    from .beam import Search, Summarizer, check_number
    from .data import BartTokenizer, Tokenizer, as_pairs, learn_tokenizer, load_tokenizer
    from .model import ACTIVATIONS, Config, Transformer, contents, read_weights, staged

# Ours on the left, HF's on the right. A tensor's name is translated one part at a time:
# decoder.layers.0.cross_attention.query.bias is decoder.layers.0.encoder_attn.q_proj.bias.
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


def hf_name(name: str, family: str) -> str:
    """HF's name for one of our tensors, without the "model." that only some checkpoints have."""
    if name.startswith("head."):
        return "shared.weight" if name == "head.weight" else "final_logits_bias"
    parts = TENSOR_NAMES | {"norm": "layernorm_embedding" if family == "bart" else "layer_norm"}
    return ".".join(parts.get(part, part) for part in name.split("."))


def config_from_hf(folder: Path) -> Config:
    hf = _architecture(folder)  # its config.json
    return Config(**{ours: hf[theirs] for ours, theirs in CONFIG_NAMES.items()})


def model_from_hf(folder: Path) -> Transformer:
    config = config_from_hf(folder)
    with torch.device("meta"):  # shapes without memory, since every weight is about to be replaced
        model = Transformer(config)
    hf = _matched(read_tensors(folder), model)  # one tensor for each of ours, under HF's name
    weights = {name: hf[hf_name(name, config.family)] for name in model.state_dict()}
    model.load_state_dict(weights, assign=True)
    return model.eval()


def to_hf(model: Transformer, tokenizer: Tokenizer, search: Search, folder: Path) -> None:
    """The way back. It writes a folder on which HF's bare `generate()` gives our summaries."""
    family = model.config.family
    weights = {f"model.{hf_name(name, family)}": x for name, x in model.state_dict().items()}
    weights["final_logits_bias"] = weights.pop("model.final_logits_bias")[None]  # HF's is (1, V)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    tokenizer.save(folder)
    _write_settings(model.config, tokenizer, search, folder)


# ---- A first reading can stop here. --------------------------------------------------------------
# Checkpoints were saved by many versions of many programs. What follows evens out their habits.

# What HF assumes where an older config.json is silent.
HF_DEFAULTS = {
    "bart": {"scale_embedding": False, "decoder_start_token_id": 2},
    "pegasus": {"scale_embedding": False, "decoder_start_token_id": 0},
}
# One matrix embeds the source, embeds the target and predicts. HF may store it under any of these.
EMBEDDING_NAMES = ["shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head"]
# Whatever HF, DDP or Lightning put before a tensor's name, and what torch.compile puts in it.
_WRAPPERS = re.compile(
    r"^.*?(?=\b(encoder\.|decoder\.|shared\.|lm_head\.|final_logits_bias))|_orig_mod\."
)
_ADAPTER = (
    "it holds a LoRA adapter, which we do not apply. With PEFT, call merge_and_unload() and then "
    "save_pretrained() into a new folder"
)


def read_json(path: Path) -> dict[str, Any]:
    """A file's settings, less those that are null. A missing file has none."""
    settings = dict(json.loads(path.read_bytes())) if path.exists() else {}
    return {key: value for key, value in settings.items() if value is not None}


def _architecture(folder: Path) -> dict[str, Any]:
    hf = read_json(folder / "config.json")
    if hf.get("model_type") not in HF_DEFAULTS:
        raise ValueError(f"its architecture is {hf.get('model_type')}. Use a BART or a PEGASUS")
    hf = HF_DEFAULTS[hf["model_type"]] | hf
    # HF's search starts with the token that its own settings name. If that is null, with BOS.
    generation, start = read_json(folder / "generation_config.json"), "decoder_start_token_id"
    if json.loads((folder / "config.json").read_bytes()).get(start, 0) is None:
        hf[start] = hf.get("bos_token_id", 0)
    hf[start] = generation.get(start, generation.get("bos_token_id", hf[start]))

    if (activation := hf["activation_function"]) not in ACTIVATIONS:
        raise ValueError(f"its activation is {activation}. Use a model with gelu or relu")
    if any(hf[f"decoder_{x}"] != hf[f"encoder_{x}"] for x in ("attention_heads", "ffn_dim")):
        raise ValueError("its decoder's layers differ from its encoder's. Use another model")
    return hf


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Every tensor in an HF folder: safetensors or pickles, in one file or in shards."""
    tensors: dict[str, Tensor] = {}
    for file in _weight_files(folder):
        if file.suffix == ".safetensors":
            tensors |= read_weights(file)
        else:  # weights_only: a pickle may not run code
            saved = torch.load(file, map_location="cpu", weights_only=True)
            tensors |= saved.get("state_dict", saved)  # Lightning keeps them there
    if not tensors:
        raise ValueError("it has no model.safetensors or pytorch_model.bin. Copy the weights in")
    if any(".lora_" in name for name in tensors):
        raise ValueError(_ADAPTER)
    renamed = {_WRAPPERS.sub("", name): tensor for name, tensor in tensors.items()}
    if len(renamed) < len(tensors):
        raise ValueError("it holds the tensors of several models. Save the one to use by itself")
    return renamed


def _weight_files(folder: Path) -> list[Path]:
    for name in "model.safetensors", "pytorch_model.bin":
        if (folder / name).exists():
            return [folder / name]
        if shards := read_json(folder / f"{name}.index.json").get("weight_map"):
            return [folder / shard for shard in sorted(set(shards.values()))]
    return []


def _matched(hf: dict[str, Tensor], model: Transformer) -> dict[str, Tensor]:
    """The tensors in float32, without copies or leftovers, and with those that may be left out."""
    config = model.config
    copies = [hf.pop(f"{name}.weight") for name in EMBEDDING_NAMES if f"{name}.weight" in hf]
    if any(not torch.equal(copy, copies[0]) for copy in copies[1:]):
        raise ValueError("its embeddings and output head differ. Use a model that ties them")
    if copies:
        hf["shared.weight"] = copies[0]
    hf["final_logits_bias"] = hf.get("final_logits_bias", torch.zeros(config.vocab_size)).flatten()
    for stack in "encoder", "decoder":
        hf.pop(f"{stack}.version", None)  # a leftover from fairseq
        if config.family == "pegasus":  # sinusoids may be left out. Ours are real even on "meta"
            hf.setdefault(f"{stack}.embed_positions.weight", model.encoder.positions.data.clone())

    wanted = {hf_name(name, config.family) for name in model.state_dict()}
    if odd := sorted(wanted ^ hf.keys()):
        problem = "missing" if odd[0] in wanted else "unknown"
        raise ValueError(f"tensor {odd[0]} is {problem}. Use a whole summarization checkpoint")
    return {name: tensor.float().contiguous() for name, tensor in hf.items()}


# ---- Hugging Face's search settings. -------------------------------------------------------------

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
# Those that ours lacks, with the value at which each does nothing.
_UNSUPPORTED = {
    "do_sample": None,
    "temperature": 1,
    "top_k": 50,
    "top_p": 1,
    "typical_p": 1,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "bad_words_ids": None,
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": None,
    "exponential_decay_length_penalty": None,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
}
# Those that we apply, or that have no effect on a summary.
_SUPPORTED = [*SEARCH_NAMES.values(), "min_new_tokens", "max_new_tokens", "use_cache"]
_SUPPORTED += ["bos_token_id", "pad_token_id", "decoder_start_token_id", "cache_implementation"]
_SUPPORTED += ["force_bos_token_to_be_generated", "_from_model_config", "transformers_version"]


def _generation_settings(folder: Path) -> dict[str, Any]:
    """HF's search settings, under today's names, from wherever the checkpoint keeps them."""
    config, hf = read_json(folder / "config.json"), read_json(folder / "generation_config.json")
    if not hf:  # they used to stand in config.json
        hf = {key: config[key] for key in (*_SUPPORTED, *_UNSUPPORTED) if key in config}
        hf["_from_model_config"] = True
    hf = config.get("task_specific_params", {}).get("summarization", {}) | hf
    for end in "min", "max":
        if f"{end}_new_tokens" in hf:  # these leave out the start token
            hf[f"{end}_length"] = hf[f"{end}_new_tokens"] + 1
    if hf.get("min_length", 0) > hf.get("max_length", torch.inf):
        hf["min_length"] = hf["max_length"]
    if hf.get("force_bos_token_to_be_generated") and hf.get("_from_model_config"):
        hf["forced_bos_token_id"] = config.get("bos_token_id", 0)
    return hf


def search_from_hf(folder: Path, config: Config) -> Search:
    """The checkpoint's own settings, except that we always block trigrams, as the paper does."""
    hf = _generation_settings(folder)
    settings = {ours: hf[theirs] for ours, theirs in SEARCH_NAMES.items() if theirs in hf}
    settings["no_repeat_ngram"] = 3
    settings["early_stopping"] = hf.get("early_stopping") is True  # HF's may also be "never"

    in_force = _UNSUPPORTED | {key: hf.get(key) for key in _SUPPORTED}
    in_force |= {SEARCH_NAMES[ours]: value for ours, value in settings.items()}
    in_force["eos_token_id"] = config.eos_id
    ignored = []
    for key, asked in hf.items():
        applied = in_force.get(key)
        if asked and asked != applied and asked != [applied]:  # HF takes an id or a list of ids
            ignored.append(key)
    if ignored:
        warn(f"The model's settings for {', '.join(ignored)} are not applied.", stacklevel=2)
    limit = read_json(folder / "tokenizer_config.json").get("model_max_length", torch.inf)
    return Search(max_source_len=min(limit, config.max_positions), **settings)


def _write_settings(config: Config, tokenizer: Tokenizer, search: Search, folder: Path) -> None:
    architecture = {theirs: getattr(config, ours) for ours, theirs in CONFIG_NAMES.items()}
    architecture["architectures"] = [f"{config.family.title()}ForConditionalGeneration"]
    architecture["decoder_attention_heads"] = config.heads
    architecture["decoder_ffn_dim"] = config.ff_width
    architecture["forced_eos_token_id"] = search.forced_eos
    generation = {theirs: getattr(search, ours) for ours, theirs in SEARCH_NAMES.items()}
    generation |= {key: value for key, value in architecture.items() if key.endswith("_token_id")}
    text = {
        "tokenizer_class": f"{config.family.title()}Tokenizer",
        "model_max_length": search.max_source_len,
        "split_special_tokens": True,  # a "</s>" in an article stays text
    }
    if isinstance(tokenizer, BartTokenizer):
        text["add_prefix_space"] = tokenizer.bpe.pre_tokenizer.add_prefix_space
    files = {"config": architecture, "generation_config": generation, "tokenizer_config": text}
    for name, settings in files.items():
        (folder / f"{name}.json").write_text(json.dumps(settings, indent=2))


# ---- A name in, a usable model out. --------------------------------------------------------------

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")  # owner/model


def locate(name: str | Path, weights: bool = True) -> Path:
    """The folder of a model's files. One on the Hub is downloaded, perhaps without its weights."""
    folder = Path(name).expanduser()
    if (folder / "run.json").exists():  # a run of the command line
        folder /= "model"
    elif not folder.exists():
        if not HUB_NAME.fullmatch(name := str(name)):
            raise ValueError("there is no such folder. Name one, or a Hub model as owner/name")
        from huggingface_hub import hf_hub_download, snapshot_download

        folder = Path(hf_hub_download(name, "config.json")).parent
        download = partial(snapshot_download, name, revision=folder.name)  # the config's commit
        small = ["*.json", "merges.txt", "spiece.model"]
        if weights:
            folder = Path(download(allow_patterns=[*small, "model*.safetensors"]))
        if weights and not any(folder.glob("model*.safetensors")):
            folder = Path(download(allow_patterns=[*small, "pytorch_model*.bin"]))
    if (folder / "adapter_config.json").exists():
        raise ValueError(_ADAPTER)
    if not (folder / "config.json").exists():
        raise ValueError(f"there is no model in {folder}. Name a folder that holds its config.json")
    return folder


def is_converted(folder: Path) -> bool:
    return "format_version" in read_json(folder / "config.json")


def is_lfs_pointer(file: Path) -> bool:
    """Git leaves such a note in place of a large file that it has not fetched."""
    is_small = file.is_file() and file.stat().st_size < 1000
    return is_small and file.read_bytes().startswith(b"version https://git-lfs")


def load(name: str | Path) -> Summarizer:
    """The model that a Hub name, an HF folder, a saved folder or a run's folder holds."""
    folder = locate(name)
    vocabulary = "tokenizer.json", "vocab.json", "merges.txt", "spiece.model"
    for file in *_weight_files(folder), *(folder / name for name in vocabulary):
        if is_lfs_pointer(file):
            raise ValueError(f"{file.name} is only a Git LFS pointer. Run: git lfs pull")
    if is_converted(folder):
        model = Transformer.load(folder)
        saved = json.loads((folder / "search.json").read_bytes())
        search = Search(**{name: saved[name] for name in vars(Search())})
    else:
        model = model_from_hf(folder)
        search = search_from_hf(folder, model.config)
    for setting, limits in Search.LIMITS.items():
        check_number(setting, getattr(search, setting), *limits)
    if not model.is_finite():
        raise ValueError("some of its weights are NaN or infinite. Use an earlier checkpoint")
    tokenizer = load_tokenizer(folder, model.config.family)
    if tokenizer.size > model.config.vocab_size:
        raise ValueError(
            f"its tokenizer has {tokenizer.size} ids, and its embedding {model.config.vocab_size}. "
            "Copy in the model's own tokenizer, or call resize_token_embeddings in Transformers"
        )
    return Summarizer(model, tokenizer, search)


def export(summarizer: Summarizer, folder: str | Path) -> None:
    """Write a new folder that Transformers' `from_pretrained` takes."""
    folder = Path(folder).expanduser().resolve()
    if contents(folder):
        raise FileExistsError(f"{folder} is not empty. Name a new folder.")
    if not summarizer.model.is_finite():
        raise ValueError("The weights are NaN or infinite. Train again with a lower `lr`.")
    with staged(folder) as stage:
        to_hf(summarizer.model, summarizer.tokenizer, summarizer.search, stage)


# ---- A model that starts from nothing. -----------------------------------------------------------

TINY = Config(
    family="pegasus",
    vocab_size=4103,  # 4,000 pieces, after the ids that PEGASUS reserves
    max_positions=512,  # training adds more if it needs them
    width=160,
    heads=4,
    ff_width=320,
    encoder_layers=2,
    decoder_layers=2,
    activation="relu",
    scale_embedding=True,
    dropout=0.1,
    attention_dropout=0.0,
    activation_dropout=0.0,
    pad_id=0,
    eos_id=1,
    start_id=0,
    from_scratch=True,
)


def untrained(
    pairs: Iterable[Any],
    *,
    vocab_size: int = 4000,
    width: int = TINY.width,
    depth: int = TINY.encoder_layers,  # of the encoder, and of the decoder
    seed: int = 0,
) -> Summarizer:
    """A small model with random weights, and a vocabulary that is learned from the pairs."""
    for name, value in {"vocab_size": vocab_size, "width": width, "depth": depth}.items():
        check_number(name, value, 1, torch.inf)
    if width % TINY.heads:
        raise ValueError(f"`width` is {width}. Make it a multiple of {TINY.heads}, the heads.")
    config = replace(TINY, width=width, ff_width=2 * width)
    config = replace(config, encoder_layers=depth, decoder_layers=depth)
    texts = [text for pair in as_pairs(pairs) for text in pair]
    return from_nothing(config, learn_tokenizer(texts, vocab_size), seed)


@torch.no_grad()
def from_nothing(config: Config, tokenizer: Tokenizer, seed: int) -> Summarizer:
    with torch.random.fork_rng(devices=[]):  # the caller's random numbers stay as they are
        torch.default_generator.manual_seed(seed)
        model = Transformer(replace(config, vocab_size=tokenizer.size))
        if config.from_scratch:
            _ready_to_copy(model)
    return Summarizer(model.eval(), tokenizer, Search())


def _ready_to_copy(model: Transformer) -> None:
    """A summary copies most of its words from the document, and random weights learn that slowly.

    So a token's embedding gets a clear path from the encoder's input to the decoder's output.
    """
    width = model.config.width
    model.head.weight.normal_(std=0.6 * width**-0.5)
    for layer in *model.encoder.layers, *model.decoder.layers:
        for last in layer.self_attention.out, layer.down:  # these sublayers add nothing at first
            last.weight.zero_()
            last.bias.zero_()
    reader = model.decoder.layers[-1].cross_attention  # this one hands on what it attends to
    reader.value.weight.copy_(torch.eye(width))
    reader.out.weight.copy_(torch.eye(width))
