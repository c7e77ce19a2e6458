"""A summarizer to a folder, in our format or in Hugging Face's."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors.torch import save_file
from torch import Tensor

from ..convert_weights import config_to_hf, weights_to_hf
from .atomic import as_json, contents, staged
from .hf_search import search_to_hf
from .leakage import TRAINED_ON
from .messages import UserError, named
from .tokenizer import FILES, BartTokenizer

if TYPE_CHECKING:
    from .summarizer import Summarizer

FORMAT_VERSION = 1  # of a saved model's folder


def save(summarizer: "Summarizer", folder: str | Path, **more: Any) -> None:
    """Each of `more` becomes a JSON file beside the model."""
    folder, model = Path(folder).expanduser().resolve(), summarizer.model
    before = contents(folder)
    is_ours = {"search.json", "config.json"} <= before and all(
        key in (folder / "config.json").read_bytes() for key in (b"format_version", b"ff_width")
    )
    if before and not is_ours:
        raise UserError(f"{folder} holds other files. Name a new folder.")
    config = {"format_version": FORMAT_VERSION, **asdict(model.config)}
    search = asdict(summarizer.search) | {"unsupported": summarizer.unsupported}
    write(summarizer, folder, model.state_dict(), config=config, search=search, **more)


def export(summarizer: "Summarizer", folder: str | Path) -> None:
    """Write a new folder on which Transformers' bare `generate()` gives our summaries."""
    folder, model, search = Path(folder).expanduser().resolve(), summarizer.model, summarizer.search
    if contents(folder):
        raise UserError(f"{folder} is not empty. Name a new folder.")
    text = {
        "tokenizer_class": f"{model.config.family.title()}Tokenizer",
        "model_max_length": search.max_source_len,
        "split_special_tokens": True,  # a "</s>" in an article stays text
    }
    if isinstance(summarizer.tokenizer, BartTokenizer):
        text["add_prefix_space"] = summarizer.tokenizer.bpe.pre_tokenizer.add_prefix_space
    config = config_to_hf(model.config) | {"forced_eos_token_id": search.forced_eos}
    generation = search_to_hf(search, model.config) | summarizer.unsupported
    files = {"config": config, "generation_config": generation, "tokenizer_config": text}
    write(summarizer, folder, weights_to_hf(model), **files)


def is_finite(weights: dict[str, Tensor]) -> bool:
    return all(x.sum().isfinite() for x in weights.values())


def write(summarizer: "Summarizer", folder: Path, weights: dict[str, Tensor], **json: Any) -> None:
    if not is_finite(weights):
        raise UserError(f"The weights are NaN or infinite. Train again with a lower {named('lr')}.")
    files = summarizer.tokenizer.files() | {f"{x}.json": as_json(json[x]) for x in json}
    if summarizer.learned:
        files[TRAINED_ON] = "".join(f"{x}\n" for x in sorted(summarizer.learned)).encode()
    with staged(folder, replacing=[*FILES, TRAINED_ON]) as stage:
        for name, content in files.items():
            (stage / name).write_bytes(content)
        save_file(weights, stage / "model.safetensors", metadata={"format": "pt"})
