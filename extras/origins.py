"""What a run's folder tells of a model, or of some predictions, that came from it."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..support.files import Json, Unfinished, locate, read_json
from ..support.messages import UserError, suppress_notices
from ..support.results import in_words
from ..support.run import read_record, rows_fingerprint
from ..support.settings import Settings, pick
from ..support.summarizer import SEARCH
from . import corpus
from .old_formats import columns_of, rows_of

METHODS_IN_WORDS = {
    "teacher-forcing": "teacher forcing: it saw only true words",
    "augmentation": "masking alone: it saw true and masked words, with no KL term",
    "rteafor": "R-TeaFor: it saw true and masked words, and had to predict the same after both",
}


def training_record(name: str) -> Json:
    """The run.json of the run that trained this model. It is empty for any other model."""
    folder = locate(name, weights=False)
    record = read_json(folder.parent / "run.json") if folder.name == "model" else {}
    return record if record.get("command") == "train" else {}


def about_model(name: str) -> str:
    """What a run's model is, for the page. Of any other model, we know only what it holds."""
    record = training_record(name)
    if not record:
        return ""
    settings = record["settings"]
    model, dataset = (Path(settings[key]).name for key in ("model", "dataset"))
    steps = record.get("updates") or settings["steps"]
    method = METHODS_IN_WORDS.get(settings["method"], f"the method {settings['method']}")
    return f"The model {model}, trained on {dataset} for up to {steps:,} updates, by {method}."


class Origin(NamedTuple):
    record: Json
    unfinished: Unfinished | None

    @property
    def split(self) -> str:
        return self.record["settings"]["split"]

    @property
    def search(self) -> Settings:
        return pick(SEARCH, self.record["settings"])

    def __str__(self) -> str:
        return f"{in_words(self.record)}. {self.unfinished or ''}".rstrip()

    def documents(self) -> dict[str, str]:
        """By id, those that were decoded. There are none if the data has since gone or changed."""
        with suppress(UserError, OSError, LookupError), suppress_notices():
            settings = self.record["settings"]
            dataset = settings["dataset"]
            columns = columns_of(settings)
            if self.record["command"] == "train":
                splits = rows_of(self.record, corpus.given_splits(dataset, columns))
            elif self.split == "all":
                splits = {"all": corpus.given_splits(dataset, columns)["train"]}
            else:
                splits = corpus.load_splits(dataset, columns, [self.split])
            rows = splits[self.split][: settings["limit"]]
            if rows_fingerprint(rows) == self.record["decoded"]:
                return {row.id: row.document for row in rows}
        return {}


def origin_of(path: Path) -> Origin | None:
    """The run whose folder, or whose predictions.jsonl, this is."""
    folder = path.parent if path.name == "predictions.jsonl" else path
    record = read_record(folder) if (folder / "run.json").is_file() else None
    if record is None:
        return None
    progress = pick(Unfinished._fields, read_json(folder / "metrics.json"))
    return Origin(record, Unfinished(**progress) if progress else None)
