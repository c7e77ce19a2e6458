"""convert_weights.load, with a short message for whatever is wrong with the model's files."""

import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from traceback import extract_tb

import torch
from huggingface_hub.errors import RepositoryNotFoundError
from tokenizers.models import BPE

from ..console import UserError, cause, explained, note
from ..core import FIVE, Config, Summarizer, Transformer, beam, convert_weights, data
from ..files.readers import Row
from ..settings import Flags, Options, is_ours
from ..storage import BUGS, digest, reading

TRAINED_ON = "trained_on.txt"  # beside a run's weights: a hash of each training document


@contextmanager
def loading(name: str) -> Iterator[None]:
    with explained(), reading(f"A file of the model {name}", "Copy or download it again"):
        try:
            yield
        except pickle.UnpicklingError as error:
            problem = "its pickle holds more than weights, or is damaged. Use safetensors"
            raise UserError(f"Cannot load the model {name}: {problem}.") from error
        except ValueError as error:  # one that the five files raise ends with its remedy
            if extract_tb(error.__traceback__)[-1].filename not in [m.__file__ for m in FIVE]:
                raise
            raise UserError(f"Cannot load the model {name}: {cause(error)}.") from error


def locate(name: str, weights: bool = False) -> Path:
    if is_ours(name, "tiny"):
        raise UserError("tiny knows nothing yet. Train it, and name its run's folder.")
    with loading(name):
        try:
            return convert_weights.locate(name, weights)
        except RepositoryNotFoundError as error:
            remedy = "Check the spelling, or run `hf auth login` if it is private."
            raise UserError(f"{name} is no folder, and no model on the Hub. {remedy}") from error
        except Exception as error:  # the Hub's client passes on its HTTP library's errors
            if type(error) in (ValueError, *BUGS) or Path(name).expanduser().exists():
                raise
            raise UserError(
                f"{name} is not a folder here, and the Hugging Face Hub did not deliver it "
                f"({cause(error.__cause__ or error)}). Check the name and the connection, or name "
                "a folder that holds the model."
            ) from error


@torch.no_grad()
def try_out(summarizer: Summarizer) -> None:
    """A damaged value is found by using it."""
    model, config = summarizer.model, summarizer.model.config
    ids = torch.tensor([[config.start_id, config.eos_id, config.pad_id]])
    model.train()(ids, ids >= 0, ids[None])
    model.eval()
    brief: Flags = {"max_source_len": 3, "min_len": 0, "max_len": 3}
    with warnings.catch_warnings(action="ignore"):  # that the summary is cut off
        summarizer.summarize(["a"], device="cpu", precision="fp32", **brief)


def configuration(name: str) -> Config:
    """So that a run is planned, and perhaps refused, before its weights are downloaded."""
    tokenizer = data.BartTokenizer(BPE({"<s>": 0, "<pad>": 1, "</s>": 2, "<unk>": 3, "a": 4}, []))
    for family in "bart", "pegasus":  # a bug in the code shows here, and no file is blamed for it
        model = Transformer(replace(convert_weights.TINY, family=family, vocab_size=8))
        try_out(Summarizer(model, tokenizer, beam.Search()))
    folder = locate(name)
    with loading(name), torch.device("meta"):
        is_saved = convert_weights.is_converted(folder)
        config = Config.load(folder) if is_saved else convert_weights.config_from_hf(folder)
        return Transformer(config).config


def load(name: str) -> Summarizer:
    configuration(name)
    folder = locate(name, weights=True)
    with loading(name):
        summarizer = convert_weights.load(folder)
        try_out(summarizer)
    return summarizer


def fingerprint(summarizer: Summarizer) -> str:
    """Tells models apart, wherever they lie. Training moves every tensor, so samples do."""
    tensors = summarizer.model.state_dict().values()
    return digest(tensor.flatten()[:256].numpy().tobytes() for tensor in tensors)


def mark(row: Row) -> str:
    return digest([row.document.strip()])


def check_unseen(options: Options, rows: list[Row]) -> None:
    """Scores on a model's own training rows flatter it."""
    folder, seen = locate(options.model), ""
    if (folder / TRAINED_ON).exists():
        marks = set((folder / TRAINED_ON).read_text(errors="replace").split())
        if count := sum(mark(row) in marks for row in rows):
            seen = f"{count} of these {len(rows)} rows"
    elif (path := folder.parent / "run.json").exists():  # the first release kept no marks
        with reading(path):
            if convert_weights.read_json(path)["settings"]["dataset"] == options.dataset:
                seen = "most of these rows" if Path(options.dataset).is_file() else ""
    if seen:
        note(
            f"Warning: the model was trained on {seen}, so the scores flatter it. For the held-out "
            "rows, see its run's metrics.json, or put the file in a folder under the name "
            f"train{Path(options.dataset).suffix or '.jsonl'} and evaluate that folder."
        )
