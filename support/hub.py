"""From a model's name to the folder of its files, which may first be downloaded from the Hub."""

import re
from functools import partial
from pathlib import Path

from .atomic import contents
from .messages import BUGS, UserError, cause

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")  # owner/model
SMALL_FILES = ["*.json", "merges.txt", "spiece.model", "trained_on.txt"]
WEIGHT_FILES = ["model*.safetensors", "pytorch_model*.bin"]  # the first kind that a model has
ADAPTER = (
    "The model holds a LoRA adapter, which we do not apply. With PEFT, call merge_and_unload() and "
    "then save_pretrained() into a new folder."
)


def locate(name: str | Path, weights: bool = True) -> Path:
    """Without `weights`, only the config.json of a model on the Hub is fetched."""
    folder = Path(name).expanduser()
    if folder.is_file():
        raise UserError(
            f"{name} is one file, but a model is a folder with its config and tokenizer too. Name "
            "that folder. For a file from torch.save, load it into its model in Transformers, and "
            "call save_pretrained() on the model and on its tokenizer."
        )
    if "run.json" in contents(folder):  # a run of the command line
        folder /= "model"
        if not contents(folder):
            remedy = "A run saves one when it first validates, so let it train for longer."
            raise UserError(f"The run {name} holds no model. {remedy}")
    elif not folder.exists():
        if not HUB_NAME.fullmatch(str(name)):
            raise UserError(f"There is no folder {name}. Name one, or a Hub model as owner/name.")
        folder = download(str(name), weights)

    files = contents(folder)
    if "adapter_config.json" in files:
        raise UserError(ADAPTER)
    if "config.json" not in files:
        inside = sorted(str(file.parent) for file in folder.glob("*/config.json"))
        remedy = " or ".join(inside[-3:]) or "a folder that holds its config.json"
        raise UserError(f"There is no model in {folder}. Name {remedy}.")
    return folder


def download(name: str, weights: bool) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        folder = Path(hf_hub_download(name, "config.json")).parent
        return download_weights(name, commit=folder.name) if weights else folder
    except errors.RepositoryNotFoundError as error:
        remedy = "Check the spelling, or run `hf auth login` if it is private."
        raise UserError(f"{name} is no folder, and no model on the Hub. {remedy}") from error
    except BUGS:
        raise
    except Exception as error:  # the Hub's client passes on its HTTP library's errors
        raise UserError(
            f"{name} is not a folder here, and the Hugging Face Hub did not deliver it "
            f"({cause(error.__cause__ or error)}). Check the name and the connection, and type "
            "the command again. What has arrived is kept."
        ) from error


def download_weights(name: str, commit: str) -> Path:
    """Without a connection, the Hub's client returns whatever it has, and raises no error."""
    from huggingface_hub import snapshot_download

    fetch = partial(snapshot_download, name, revision=commit)
    for pattern in WEIGHT_FILES:
        folder = Path(fetch(allow_patterns=[*SMALL_FILES, pattern]))
        if any(folder.glob(pattern)):
            return folder
    raise ConnectionError("no weights arrived")


def check_fetched(file: Path) -> None:
    """Git leaves a short note in place of a large file that it has not fetched."""
    is_small = file.is_file() and file.stat().st_size < 1000
    if is_small and file.read_bytes().startswith(b"version https://git-lfs"):
        raise UserError(f"{file} is only a Git LFS pointer. Run: git lfs pull")
