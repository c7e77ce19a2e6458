"""A result belongs to what made it: a run is named by its settings, its inputs and its code."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...support.messages import UserError, flag, notice
from ..options import FIELDS, Flags
from .folder import Record, Run, folder_for, read_record


@dataclass
class Identity:
    settings: Flags  # those that training reads
    fingerprints: dict[str, str]  # of the data and of the starting model
    code: str
    version_1_fingerprints: Callable[[], dict[str, str]]

    def differences(self, record: Record) -> dict[str, str]:
        """From the run that a run.json tells of, in words, by the name of what differs."""
        now = self.version_1_fingerprints() if record["format_version"] == 1 else self.fingerprints
        found = {
            name: f"the {name} differs"
            for name, stored in record["fingerprints"].items()
            if not stored.startswith(now.get(name, "-"))
        }
        for name, value in self.settings.items():
            if (before := record["settings"].get(name, FIELDS[name].default)) != value:
                found[name] = f"{flag(name)} was {before!r} and is now {value!r}"
        return found | ({"code": "the code differs"} if record["code"][-1] != self.code else {})

    def own_folder(self, dataset: str) -> Path:
        method = self.settings["method"].rpartition(":")[2]
        return folder_for(dataset, method, [self.settings, self.fingerprints, self.code])

    def folder(self, typed: Flags) -> Path:
        """Where the run is. Unfinished work of other code is not passed over unasked."""
        if typed.get("out"):
            return Path(typed["out"]).expanduser()
        own, earlier = self.own_folder(typed["dataset"]), []
        for other in [] if has_begun(own) else namesakes(own):
            with suppress(UserError):  # a damaged one is no concern of this run
                if (record := read_record(other)) and record["command"] == "train":
                    changed = self.differences(record)
                    is_open = changed.keys() == {"code"} and not (other / "metrics.json").exists()
                    if (is_open or not changed) and typed.get("resume") is not False:
                        return other
                    if changed and not changed.keys() & typed.keys():  # it is of the same command
                        earlier.append(f"{other}, where {' and '.join(changed.values())}")
        if earlier:
            notice(f"This is a new run. The earlier one is {earlier[0]}.")
        return own

    def check(self, run: Run, typed: Flags) -> bool:
        """Refuse a folder that holds another run. Returns whether other code last worked on it."""
        changed = self.differences(run.record) if has_begun(run.folder) else {}
        if changed.keys() - {"code"}:
            remedy = "Undo the change to continue that run, or name a new folder with --out."
            problem = f"holds another run: {'; '.join(changed.values())}"
            raise UserError(f"{run.folder} {problem}. {remedy}")
        if changed and not typed.get("resume"):
            is_taken = "out" in typed or run.folder == self.own_folder(typed["dataset"])
            afresh = "move it away or name another --out" if is_taken else "type --no-resume"
            raise UserError(
                f"{run.folder} was trained by other code: it has been edited or upgraded since. "
                f"To go on with that run under this code, type --resume. To start afresh, {afresh}."
            )
        return bool(changed)


def has_begun(folder: Path) -> bool:
    """Whether any training has been saved in it."""
    return any((folder / name).exists() for name in ("checkpoint.pt", "model", "metrics.json"))


def namesakes(folder: Path) -> list[Path]:
    """The runs whose names differ from this one only in the hash, newest first."""
    found = filter(has_begun, folder.parent.glob(f"{folder.name[:-8]}{'?' * 8}"))
    return sorted(found, key=lambda path: -path.stat().st_mtime)
