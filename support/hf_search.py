"""The settings of Hugging Face's (HF's) `generate` to those of our search, and back."""

from math import inf
from pathlib import Path

from ..beam import Search
from ..model import Config
from .files import Json, read_json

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
# Those that we apply, and those that have no effect on the best summary unless HF samples, or is
# given a second model to assist it.
KNOWN = [
    *SEARCH_NAMES.values(),
    *["min_new_tokens", "max_new_tokens", "force_bos_token_to_be_generated"],
    *["decoder_start_token_id", "bos_token_id", "pad_token_id"],
    *["temperature", "top_k", "top_p", "typical_p", "num_return_sequences"],
    *["num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"],
    *["assistant_lookbehind", "target_lookbehind"],
    *["use_cache", "cache_implementation", "return_dict_in_generate"],
    *["_from_model_config", "transformers_version"],
]


def search_from_hf(folder: Path, config: Config) -> tuple[Search, Json]:
    """A checkpoint's own search, and those of its settings that ours cannot follow."""
    hf = settings_in_force(folder)
    settings = {ours: hf[theirs] for ours, theirs in SEARCH_NAMES.items() if theirs in hf}
    settings["early_stopping"] = hf.get("early_stopping") is True  # HF's may also be "never"
    stated = read_json(folder / "tokenizer_config.json").get("model_max_length") or inf
    settings["max_source_len"] = min(stated, config.max_positions)
    unsupported = {key: value for key, value in hf.items() if not can_follow(key, value, config)}
    return Search(**settings), unsupported


def settings_in_force(folder: Path) -> Json:
    hf_config = read_json(folder / "config.json")
    generation = read_json(folder / "generation_config.json")
    if not generation:  # they used to stand in config.json
        generation = {key: hf_config[key] for key in (*KNOWN, *LACKED) if key in hf_config}
        generation["_from_model_config"] = True
    hf = HF_SEARCH | {key: value for key, value in generation.items() if value is not None}
    for end in "min", "max":
        if f"{end}_new_tokens" in hf:  # these leave out the start token
            hf[f"{end}_length"] = hf[f"{end}_new_tokens"] + 1
    if hf.get("min_length", 0) > hf.get("max_length", inf):
        hf["min_length"] = hf["max_length"]
    if hf.get("force_bos_token_to_be_generated") and hf.get("_from_model_config"):
        hf["forced_bos_token_id"] = hf_config.get("bos_token_id") or 0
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
