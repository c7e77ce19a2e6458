"""Files: how they are read, safely written and hashed, and where a model's are found."""

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from safetensors import SafetensorError

from .messages import BUGS, UserError, cause, is_out_of_memory, reading

Json = dict[str, Any]  # an object in a file, whose shape is not known until it has been checked


def read_json(path: Path) -> Json:
    """A file's entries. A missing file has none."""
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def read_versioned(path: Path, newest: int) -> Json:
    """One of our own files, which all say in which format they are."""
    return check_version(json.loads(path.read_bytes()), path, newest)


def check_version(stored: Json, path: Path, newest: int) -> Json:
    if stored["format_version"] > newest:
        raise UserError(f"{path} was written by a newer release. Upgrade R-TeaFor to open it.")
    return stored


def digest(parts: Iterable[str | bytes | memoryview]) -> str:
    """One short hash, for texts, weights and code alike."""
    sha256 = hashlib.sha256()
    for part in parts:
        sha256.update(part.encode(errors="replace") if isinstance(part, str) else part)
    return sha256.hexdigest()[:16]


# ---- Writing. However it is cut short, a folder has all the old files or all the new. ------------

PARTIAL, WHOLE = ".rteafor-partial-", ".rteafor-whole-"  # how the names of scratch folders begin
GONE = ".gone"  # in a scratch folder, x.gone says that x is to be deleted


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Explain a failed write. Torch and safetensors report one with errors of their own."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"Cannot write in {folder} ({cause(error)}). Check its path, its permissions and the "
            "disk's free space, then try again. What was saved before is intact."
        ) from error


@contextmanager
def staged(folder: Path, replacing: Iterable[str] = ()) -> Iterator[Path]:
    """Yields a scratch folder, whose files then enter `folder`. Those in `replacing` leave it.

    Several files cannot be moved in one step, but the scratch folder can be renamed in one. From
    then on the write counts as done: if we are killed, the next reader finishes the move.
    """
    stage = folder / f"{PARTIAL}{uuid4().hex[:8]}"
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    with writing(folder):
        try:
            stage.mkdir(parents=True)
            yield stage
            for name in set(replacing) - recover_and_list(stage):
                (stage / f"{name}{GONE}").touch()
            for file in stage.iterdir():
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
                with suppress(OSError):  # safetensors makes its files private; some disks refuse
                    file.chmod(stage.stat().st_mode & 0o666)
            stage.rename(folder / f"{WHOLE}{time.time_ns()}-{os.getpid()}")
        finally:
            shutil.rmtree(stage, ignore_errors=True)
            finish_writes(folder)
            with suppress(OSError):  # a folder that was made for nothing goes again
                for path in new:
                    path.rmdir()


def finish_writes(folder: Path) -> None:
    for stage in sorted(folder.glob(f"{WHOLE}*")):
        # A model's folder counts as one once it has its config.json, so that comes last.
        for file in sorted(stage.glob("*"), key=lambda file: file.name == "config.json"):
            with suppress(FileNotFoundError):  # another process is finishing it too
                if file.suffix == GONE:
                    (folder / file.stem).unlink(missing_ok=True)
                    file.unlink()
                else:
                    file.replace(folder / file.name)
        shutil.rmtree(stage, ignore_errors=True)


def recover_and_list(folder: Path) -> set[str]:
    """Finish any write that a kill cut short, and return the folder's names, less its scratch."""
    finish_writes(folder)
    return {file.name for file in folder.glob("*") if not file.name.startswith(PARTIAL)}


def as_json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode()


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    with staged(folder) as stage:
        for name, content in files.items():
            (stage / name).write_bytes(content)


# ---- From a model's name to its folder, which may first be downloaded from the Hub. --------------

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
    is_bare = (folder / "model.pt").exists() and not (folder / "config.json").exists()
    if folder.is_file() or is_bare:
        raise UserError(
            f"{name} is one file of weights, but a model is a folder with its config and tokenizer "
            "too. Name that folder. For a file from fairseq or torch.save, first convert it to a "
            "model of Transformers, and call save_pretrained() on that and on its tokenizer."
        )
    if "run.json" in recover_and_list(folder):  # a run of the command line
        folder /= "model"
        if not recover_and_list(folder):
            remedy = "A run saves one when it first validates, so let it train for longer."
            raise UserError(f"The run {name} holds no model. {remedy}")
    elif not folder.exists():
        if not HUB_NAME.fullmatch(str(name)):
            raise UserError(f"There is no folder {name}. Name one, or a Hub model as owner/name.")
        folder = download(str(name), weights)

    files = recover_and_list(folder)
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
            f"({cause(error.__cause__ or error)}). Check the name, your access and the "
            "connection, and type the command again. What has arrived is kept."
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


class Unfinished(NamedTuple):
    """How far a run had got, if the model that was named is that of an unfinished run."""

    weights_of_update: int
    stopped_at_update: int
    planned_updates: int

    def __str__(self) -> str:
        return (
            f"The model's run is unfinished: it had got to update {self.stopped_at_update} of "
            f"{self.planned_updates}, and these are the weights of update {self.weights_of_update}."
        )


def unfinished_run(model_folder: Path) -> Unfinished | None:
    run = model_folder.resolve().parent
    if model_folder.resolve().name != "model" or not (model_folder / "validation.json").exists():
        return None
    with reading(run / "run.json"):
        record = read_json(run / "run.json")
        if not record or "best" in record:  # that entry is written after the last update
            return None
        weights_of = read_json(model_folder / "validation.json")["step"]
        stopped_at = max(weights_of, record.get("saved_step", 0))
        planned = record.get("updates") or record["settings"]["steps"]  # --hours sets "updates"
    return Unfinished(weights_of, stopped_at, planned)
