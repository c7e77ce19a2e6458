"""Hugging Face (HF) checkpoints of BART and PEGASUS to ours, and back. No weight changes.

    python convert_weights.py facebook/bart-large models/bart-large
    python convert_weights.py runs/xsum-rteafor-1a2b3c4d exported --to-hf

A checkpoint holds a config, which is the model's settings, and tensors. Ours and HF's hold the same
values under other names, so each direction is a walk over the same tables of names. The files
themselves are read and checked in support/loading.py.
"""

if __name__ == "__main__":  # app/ reads the flags, and then imports this file to do the work
    from app import convert_main

    raise SystemExit(convert_main())

import re
from typing import Any

import torch
from torch import Tensor

from .model import Config, Transformer, sinusoids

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
