"""A result belongs to what made it: a run is named by its settings, its inputs and its code."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ...support.messages import UserError, flag, notice
from ...support.stored import Json
from ..options import FIELDS, Flags
from .folder import Run, first_format, folder_for, has_begun, read_record

OTHER_RUN = "Undo the change to continue that run, or name a new folder with --out."


@dataclass
class Identity:
    settings: Flags  # those that decide the weights
    fingerprints: dict[str, str]  # of the data and of the starting model
    code: str

    def default_folder(self, dataset: str) -> Path:
        method = short_name(self.settings["method"])
        return folder_for(dataset, method, [self.settings, self.fingerprints, self.code])

    def differences(self, record: Json) -> dict[str, str]:
        """How the run in a run.json differs from this one: in words, by the name of what does."""
        found = {}
        for name, stored in record["fingerprints"].items():
            now = self.fingerprints.get(name)
            if not now or not stored.startswith(now):  # the first release kept longer hashes
                found[name] = f"the {name} differs"
        for name, now in self.settings.items():
            before = record["settings"].get(name, FIELDS[name].default)
            if before != now:
                found[name] = f"{flag(name)} was {before!r} and is now {now!r}"
        if record["code"][-1] != self.code:
            found["code"] = "the code differs"
        return found

    def check(self, run: Run, typed: Flags) -> None:
        """Refuse a folder that holds another run, or one of other code unless --resume is typed."""
        changed = self.differences(run.record)
        if changed.keys() - {"code"}:
            problem = f"{run.folder} holds another run: {'; '.join(changed.values())}"
            raise UserError(f"{problem}. {OTHER_RUN}")
        if changed and not typed.get("resume"):
            is_taken = "out" in typed or run.folder == self.default_folder(typed["dataset"])
            afresh = "move it away or name another --out" if is_taken else "type --no-resume"
            raise UserError(
                f"{run.folder} was trained by other code: it has been edited or upgraded since. "
                f"To go on with that run under this code, type --resume. To start afresh, {afresh}."
            )


def short_name(method: str) -> str:
    """mine.py:rising   ->   rising"""
    return method.rpartition(":")[2]


def find_folder(own: Path, identity_in: Callable[[int], Identity], typed: Flags) -> Path:
    """The run's own folder, unless another holds this run, or unfinished work that other code did.

    `identity_in` gives the command's identity as a run of that format would have recorded it.
    """
    if has_begun(own):
        return own
    earlier = []
    for folder in runs_named_like(own):
        try:
            record = read_record(folder)
            if not record or record["command"] != "train":
                continue
            changed = identity_in(first_format(record)).differences(record)
        except UserError:  # a damaged one is no concern of this run
            continue
        is_open = changed.keys() == {"code"} and not (folder / "metrics.json").exists()
        if (is_open or not changed) and typed.get("resume") is not False:
            return folder
        is_same_command = changed.keys().isdisjoint(typed)
        if changed and is_same_command:
            earlier.append(f"{folder}, where {' and '.join(changed.values())}")
    if earlier:
        notice(f"This is a new run. The earlier one is {earlier[0]}.")
    return own


def runs_named_like(folder: Path) -> list[Path]:
    """The runs whose names differ from this one only in the hash, newest first."""
    found = filter(has_begun, folder.parent.glob(f"{folder.name[:-8]}{'?' * 8}"))
    return sorted(found, key=lambda path: -path.stat().st_mtime)
