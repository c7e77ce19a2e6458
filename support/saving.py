"""A summarizer to a folder, in our format or in Hugging Face's."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors.torch import save_file
from torch import Tensor

from ..convert_weights import config_to_hf, weights_to_hf
from .atomic import as_json, contents, staged, write_files
from .hf_search import search_to_hf
from .leakage import TRAINED_ON
from .messages import UserError, named
from .tokenizer import FILES, BartTokenizer

if TYPE_CHECKING:
    from .summarizer import Summarizer

FORMAT_VERSION = 2  # of a saved model's folder. Format 1 has other hashes in trained_on.txt


def save(summarizer: "Summarizer", folder: str | Path, **more: object) -> None:
    """Each of `more` becomes a JSON file beside the model."""
    folder = Path(folder).expanduser().resolve()
    if contents(folder) and not is_earlier_save(folder):
        raise UserError(f"{folder} holds other files. Name a new folder.")
    config = {"format_version": FORMAT_VERSION, **asdict(summarizer.model.config)}
    json_files = {"config": config, "search": search_json(summarizer), **more}
    write(summarizer, folder, summarizer.model.state_dict(), json_files)


def is_earlier_save(folder: Path) -> bool:
    if not {"search.json", "config.json"} <= contents(folder):
        return False
    config = (folder / "config.json").read_bytes()
    return b"format_version" in config and b"ff_width" in config


def search_json(summarizer: "Summarizer") -> dict[str, object]:
    return asdict(summarizer.search) | {"unsupported": summarizer.unsupported}


def save_search(summarizer: "Summarizer", folder: Path) -> None:
    """Change how the model that is saved in this folder searches."""
    write_files(folder, {"search.json": as_json(search_json(summarizer))})


def export(summarizer: "Summarizer", folder: str | Path) -> None:
    """Write a new folder on which Transformers' bare `generate()` gives our summaries."""
    folder = Path(folder).expanduser().resolve()
    if contents(folder):
        raise UserError(f"{folder} is not empty. Name a new folder.")
    config, search, tokenizer = summarizer.model.config, summarizer.search, summarizer.tokenizer
    tokenizer_config = {
        "tokenizer_class": f"{config.family.title()}Tokenizer",
        "model_max_length": search.max_source_len,
        "split_special_tokens": True,  # a "</s>" in an article stays text
    }
    if isinstance(tokenizer, BartTokenizer):
        tokenizer_config["add_prefix_space"] = tokenizer.bpe.pre_tokenizer.add_prefix_space
    json_files = {
        "config": config_to_hf(config) | {"forced_eos_token_id": search.forced_eos},
        "generation_config": search_to_hf(search, config) | summarizer.unsupported,
        "tokenizer_config": tokenizer_config,
    }
    write(summarizer, folder, weights_to_hf(summarizer.model), json_files)


def is_finite(weights: dict[str, Tensor]) -> bool:
    return all(x.sum().isfinite() for x in weights.values())


def write(
    summarizer: "Summarizer",
    folder: Path,
    weights: dict[str, Tensor],
    json_files: Mapping[str, object],
) -> None:
    if not is_finite(weights):
        raise UserError(f"The weights are NaN or infinite. Train again with a lower {named('lr')}.")
    files = summarizer.tokenizer.files()
    for name, content in json_files.items():
        files[f"{name}.json"] = as_json(content)
    if summarizer.learned:
        files[TRAINED_ON] = "".join(f"{x}\n" for x in sorted(summarizer.learned)).encode()
    with staged(folder, replacing=[*FILES, TRAINED_ON]) as stage:
        for name, data in files.items():
            (stage / name).write_bytes(data)
        save_file(weights, stage / "model.safetensors", metadata={"format": "pt"})
