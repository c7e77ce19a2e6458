"""A run's published results are its predictions.jsonl and metrics.json, and its model's search.

Once it has them, they change in only two cases: its own command types another search, or asks for
the whole test split where it had only a part or another split. Anything else is a trial, whose
results are saved apart. Results that are replaced become a trial, so none is ever lost.
"""

import json
import shlex
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...support import saving
from ...support.atomic import as_json, write_files
from ...support.hashing import digest
from ...support.messages import UserError, suppress_notices
from ...support.settings import SEARCH, Settings, choose, pick
from ...support.stored import Json, read_json
from ...support.unfinished import Unfinished
from ..console import note
from ..files import corpus
from ..files.columns import Columns
from ..options import Flags, spelled
from . import old_formats
from .evaluating import Evaluation
from .folder import FORMAT_VERSION, first_format, read_record

SEARCHING = [*SEARCH, "preset"]
Files = dict[str, bytes]


def publish(evaluation: Evaluation, typed: Flags) -> Path:
    """Save the results of the run's own command. Returns the folder that they are in."""
    run = evaluation.run
    if publish_if_first(evaluation):
        return run.folder
    files = result_files(evaluation)
    published = {name: (run.folder / name).read_bytes() for name in files}
    changed = changed_settings(run.record["settings"], run.settings)
    if not changed and files == published:
        note(f"{run.folder} is finished. These are its results.")
        return run.folder

    with run.locked():
        if may_replace(changed, typed, run.settings):
            earlier = save_trial(run.folder, run.record, published)
            write_published(evaluation, files)
            what = "results and its model's search" if run.command == "train" else "results"
            note(f"This replaces the run's {what}. The earlier results are now in {earlier}.")
            return run.folder
        record = run.record_with(**provenance(evaluation))
        note(f"This is a trial. {run.folder} keeps its own results, of {describe(run.record)}.")
        return save_trial(run.folder, record, files)


def publish_if_first(evaluation: Evaluation) -> bool:
    """Give its results to a run that has none. This is all that a comparison may do."""
    if evaluation.run.has_published():
        return False
    files = result_files(evaluation)
    with evaluation.run.locked():
        write_published(evaluation, files)
    return True


def changed_settings(before: Settings, now: Settings) -> set[str]:
    """Format 1 has 0 or "" where a setting was left open, and later formats have None."""
    compared = [*SEARCHING, "split", "limit"]
    return {name for name in compared if (before.get(name) or None) != (now[name] or None)}


def may_replace(changed: set[str], typed: Flags, settings: Settings) -> bool:
    if changed_search := changed.intersection(SEARCHING):
        return not changed_search.isdisjoint(typed)
    is_whole_test_split = settings["split"] == "test" and settings["limit"] is None
    return bool(changed) and is_whole_test_split


def result_files(evaluation: Evaluation) -> Files:
    decoded = evaluation.decoded()
    lines = "".join(json.dumps(line) + "\n" for line in decoded["lines"])
    metrics = decoded["metrics"]
    if evaluation.unfinished:
        metrics |= evaluation.unfinished._asdict()
    return {"predictions.jsonl": lines.encode(), "metrics.json": as_json(metrics)}


def provenance(evaluation: Evaluation) -> Json:
    """The entries of run.json that say what made the results beside it."""
    entries = evaluation.run.environment()
    if evaluation.run.command == "evaluate":
        entries["code"] = [evaluation.run.code]
    entries["decoded"] = corpus.fingerprint(evaluation.rows)
    entries["search_precision"] = evaluation.machine.search_precision
    return entries


def write_published(evaluation: Evaluation, files: Files) -> None:
    run = evaluation.run
    if run.command == "train":
        saving.save_search(evaluation.summarizer, run.model)
    run.update_record(files, **provenance(evaluation))


def save_trial(run_folder: Path, record: Json, files: Files) -> Path:
    name = digest([describe(record), *files.values()])[:8]
    folder = run_folder / "trials" / name
    write_files(folder, {"run.json": as_json(record), **files})
    return folder


# ---- What `score` learns of the run that some predictions came from. -----------------------------


def describe(record: Json) -> str:
    settings = record["settings"]
    search = shlex.join(spelled(pick(SEARCH, settings)))
    limit = settings.get("limit")
    rows = f"the first {limit} rows of the" if limit else "the"
    return f"{rows} {settings['split']} split, with {search}"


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
        return f"{describe(self.record)}. {self.unfinished or ''}".rstrip()

    def documents(self) -> dict[str, str]:
        """By id, those that were decoded. There are none if the data has since gone or changed."""
        with suppress(UserError, OSError, KeyError), suppress_notices():
            settings = self.record["settings"]
            version = first_format(self.record)
            if self.record["command"] == "train" and version < FORMAT_VERSION:
                splits = old_formats.load_splits(version, settings)
            else:
                wanted = corpus.SPLITS if self.record["command"] == "train" else [self.split]
                columns = choose(Columns(), settings)
                splits = corpus.load_splits(settings["dataset"], columns, wanted)
            rows = splits[self.split][: settings["limit"]]
            if corpus.fingerprint(rows) == self.record["decoded"]:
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
