"""From a model's name to the folder of its files, which may first be downloaded."""

import re
from functools import partial
from pathlib import Path

from .atomic import contents
from .messages import BUGS, UserError, cause

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")  # owner/model
ADAPTER = (
    "The model holds a LoRA adapter, which we do not apply. With PEFT, call merge_and_unload() and "
    "then save_pretrained() into a new folder."
)


def locate(name: str | Path, weights: bool = True) -> Path:
    """Without `weights`, only the config.json of a model on the Hub is fetched."""
    folder = Path(name).expanduser()
    if "run.json" in contents(folder):  # a run of the command line
        folder /= "model"
    elif not folder.exists():
        if not HUB_NAME.fullmatch(str(name)):
            raise UserError(f"There is no folder {name}. Name one, or a Hub model as owner/name.")
        folder = downloaded(str(name), weights)
    if "adapter_config.json" in (files := contents(folder)):
        raise UserError(ADAPTER)
    if "config.json" not in files:
        inside = sorted(str(file.parent) for file in folder.glob("*/config.json"))
        remedy = " or ".join(inside[-3:]) or "a folder that holds its config.json"
        raise UserError(f"There is no model in {folder}. Name {remedy}.")
    return folder


def downloaded(name: str, weights: bool) -> Path:
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    try:
        folder = Path(hf_hub_download(name, "config.json")).parent
        download = partial(snapshot_download, name, revision=folder.name)  # the config's commit
        small = ["*.json", "merges.txt", "spiece.model", "trained_on.txt"]
        if weights:
            folder = Path(download(allow_patterns=[*small, "model*.safetensors"]))
        if weights and not any(folder.glob("model*.safetensors")):
            folder = Path(download(allow_patterns=[*small, "pytorch_model*.bin"]))
        return folder
    except errors.RepositoryNotFoundError as error:
        remedy = "Check the spelling, or run `hf auth login` if it is private."
        raise UserError(f"{name} is no folder, and no model on the Hub. {remedy}") from error
    except BUGS:
        raise
    except Exception as error:  # the Hub's client passes on its HTTP library's errors
        raise UserError(
            f"{name} is not a folder here, and the Hugging Face Hub did not deliver it "
            f"({cause(error.__cause__ or error)}). Check the name and the connection, or name a "
            "folder that holds the model."
        ) from error


def check_fetched(file: Path) -> None:
    """Git leaves a short note in place of a large file that it has not fetched."""
    is_small = file.is_file() and file.stat().st_size < 1000
    if is_small and file.read_bytes().startswith(b"version https://git-lfs"):
        raise UserError(f"{file} is only a Git LFS pointer. Run: git lfs pull")
