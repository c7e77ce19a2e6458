"""Brings what an earlier release stored to today's format. No other file knows the old ones.

Runs of formats 1 to 3 did not record their rows, so the rule of their day chooses those once more:

                    rows that were held out together      rows that left training
    format 1        those with the very same document     none
    format 2        those with the same document or       those with a held-out document
                    long summary, punctuation included
    format 3        the same, without the punctuation     those with a held-out document or summary

What such a run has learned by today's rule is still never scored.
"""

import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations
from pathlib import Path

from ..convert_weights import load, load_learned
from ..data import SPLITS, Row, Splits
from ..support.checkpoints import log_length, read_checkpoint
from ..support.files import Json, digest, read_json, recover_and_list
from ..support.flags import READING
from ..support.leakage import (
    HAS_OLD_HASHES,
    LONG_SUMMARY,
    places_of,
    story_hashes,
)
from ..support.messages import UserError, suppress_notices
from ..support.run import (
    HARDWARE_SETTINGS,
    RUN_FORMAT,
    Run,
    TrainingRun,
    rows_fingerprint,
    rows_of_record,
    used_fingerprints,
)
from ..support.settings import Settings, pick
from ..support.text_checks import WORD, with_both_sides
from . import corpus
from .tables.columns import Columns

QUOTED = re.compile(r'"(?:[^"]++|"")*+"')

# ---- Runs. ---------------------------------------------------------------------------------------


def todays_record(record: Json, run: TrainingRun) -> Json:
    """An old run.json as today's command would have recorded it. Nothing is written yet."""
    version = first_format(record)
    settings = dict(record["settings"])
    if version < 3 and run.recipe.save_every is None:
        settings["save_every"] = None  # they stored a default for it

    readings = []
    for unquoted in ways_to_unquote(run.splits):
        splits = with_unquoted(unquoted, run.splits)
        cut = cut_splits(version, splits, settings.get("train_limit"))
        rows = cut | {"train": rows_trained_on(version, cut)}

        # A fingerprint that fits today's input by the old rule is replaced by today's.
        by_old_rule = data_fingerprints(version, cut, rows)
        by_old_rule["starting model"] = start_fingerprint(version, run)
        fingerprints = dict(run.fingerprints)
        for name, stored in record["fingerprints"].items():
            if not stored.startswith(by_old_rule[name]):  # the first release kept longer hashes
                fingerprints[name] = "other"
        reading: Json = {"fingerprints": fingerprints, "rows": places_of(rows, splits)}
        if unquoted:
            reading["unquoted"] = unquoted
        readings.append(reading)
        if fingerprints == run.fingerprints:
            readings = [reading]
            break
    return record | {
        **readings[0],
        "settings": settings,
        "code": record.get("code") or ["unknown"],
        "trained_with": record.get("trained_with") or [pick(HARDWARE_SETTINGS, settings)],
    }


def ways_to_unquote(splits: Splits) -> Iterator[list[str]]:
    """Each split has its own file, so any of those with a quoted field may have been unquoted."""
    yield []
    unquoted = with_unquoted(list(splits), splits)
    quoted = [name for name in splits if unquoted[name] != splits[name]]
    for count in range(1, len(quoted) + 1):
        yield from map(list, combinations(quoted, count))


def with_unquoted(names: list[str], splits: Splits) -> Splits:
    """In a TSV with stray quotes, all quotes are text. Until format 4, a field's own came off."""

    def text(cell: str) -> str:
        return cell[1:-1].replace('""', '"') if QUOTED.fullmatch(cell) else cell

    def unquoted(row: Row) -> Row:
        id = text(row.id) or str(row.number)
        return Row(id, text(row.document), tuple(map(text, row.summaries)), row.number)

    return splits | {name: list(map(unquoted, splits[name])) for name in names if name in splits}


def migrate(run: TrainingRun) -> None:
    """Write the record that `todays_record` made. All is read first, so a fault changes nothing."""
    changes: Json = {"format_version": RUN_FORMAT}
    with run.locked():
        if "version_1" in run.record:  # release 0.2 went on with other rows, so it has learned both
            carried = load_learned(run.model_folder)
            changes["learned_before"] = sorted(carried or learned(run.folder))
        if not run.has_finished_training():
            log_length(run.folder / "log.jsonl", read_checkpoint(run)["step"])
            if recover_and_list(run.model_folder):
                with suppress_notices():
                    best = load(run.model_folder)
                best.learned |= run.hashes
                best.save(run.model_folder)
        run.update_record(**changes)


def todays_evaluation(record: Json, run: Run) -> Json:
    """Before format 3, `evaluate` recorded only the names of its model and its data."""
    fingerprints = record["fingerprints"]
    if first_format(record) < 3:
        fingerprints = {}
        for name, setting in {"model": "model", "data": "dataset"}.items():
            if record["settings"][setting] == run.settings[setting]:
                fingerprints[name] = run.fingerprints[name]
    code = record.get("code") or ["unknown"]
    return record | {"format_version": RUN_FORMAT, "fingerprints": fingerprints, "code": code}


def first_format(record: Json) -> int:
    """The format in which a run began."""
    return record.get("first_format") or record["format_version"]


def rows_of(record: Json, splits: Splits) -> Splits:
    """The rows that a training run of any format summarizes."""
    if "rows" in record:
        return rows_of_record(record, splits)
    return cut_splits(first_format(record), splits, record["settings"].get("train_limit"))


def cut_splits(version: int, given: Splits, train_limit: int | None) -> Splits:
    keys = {1: keys_of_format_1, 2: keys_of_format_2, 3: keys_of_format_3}[version]
    with suppress_notices():
        splits = corpus.with_held_out(given, keys)
    return splits | {"train": splits["train"][:train_limit]}


def keys_of_format_1(rows: list[Row]) -> list[int]:
    return [zlib.crc32(row.document.encode()) for row in rows]


def keys_of_format_2(rows: list[Row]) -> list[int]:
    def hashes(row: Row) -> list[str]:
        found = [old_document_hash(row.document)] if row.document.strip() else []
        if len(WORD.findall(row.summary)) >= LONG_SUMMARY:
            found.append(f"summary {old_document_hash(row.summary)}")
        return found

    return corpus.group_keys(rows, [hashes(row) for row in rows])


def keys_of_format_3(rows: list[Row]) -> list[int]:
    return corpus.group_keys(rows, [story_hashes(row.document, row.references) for row in rows])


def rows_trained_on(version: int, splits: Splits) -> list[Row]:
    def hashes(document: str, summaries: list[str]) -> list[str]:
        if version == 3:
            return story_hashes(document, summaries)
        return [old_document_hash(document)] if version == 2 else []

    held_out = splits["validation"] + splits["test"]
    forbidden = {one for row in held_out for one in hashes(row.document, row.references)}
    usable = with_both_sides(splits["train"], "train")
    return [row for row in usable if forbidden.isdisjoint(hashes(row.document, [row.summary]))]


def data_fingerprints(version: int, cut: Splits, rows: Splits) -> dict[str, str]:
    if version == 3:
        return used_fingerprints(rows)
    fingerprint = fingerprint_of_format_1 if version == 1 else rows_fingerprint
    return {f"{name} data": fingerprint(cut[name]) for name in SPLITS}


def fingerprint_of_format_1(rows: list[Row]) -> str:
    parts = []
    for row in rows:
        summary = row.summaries[0] if len(row.summaries) == 1 else ""
        parts += [text.encode() + b"\xff" for text in (row.id, row.document, summary)]
    return f"{len(rows)} rows, {digest(parts)}"


def start_fingerprint(version: int, run: TrainingRun) -> str:
    if version > 1:
        return run.fingerprints["starting model"]
    tensors = (
        run.starting_model.model.state_dict().values() if run.starting_model else []
    )  # none if from scratch
    return digest(x.flatten()[:256].numpy().data for x in tensors)


# ---- Models. Their hashes cannot be made again, so a row is looked up by the old rules too. ------


def old_document_hash(document: str) -> str:
    """It ignores case and spacing, but not punctuation."""
    return digest(["".join(document.casefold().split())])


def old_hashes(document: str) -> list[str]:
    """Those that models of format 1 carry, and later models that were trained from them."""
    return [old_document_hash(document), digest([document.strip()])]


def learned_by_old_model(folder: Path, hashes: set[str]) -> set[str]:
    hashes = hashes or learned(folder.parent)
    return hashes | {HAS_OLD_HASHES} if hashes else set()


def learned(run_folder: Path) -> set[str]:
    """What a run of format 1 was trained on. The first kept no hashes, so their data is read."""
    with (
        suppress(UserError, OSError, ValueError, KeyError),
        suppress_notices(),
    ):  # it is no such run
        record = read_json(run_folder / "run.json")
        record = record.get("version_1", record)  # where release 0.2 has gone on with it
        if first_format(record) == 1:
            settings = record["settings"]
            given = corpus.given_splits(settings["dataset"], columns_of(settings))
            rows = cut_splits(1, given, settings.get("train_limit"))["train"]
            if record["fingerprints"]["train data"].startswith(fingerprint_of_format_1(rows)):
                return {HAS_OLD_HASHES, *(old_document_hash(row.document) for row in rows)}
    return set()


def columns_of(settings: Settings) -> Columns:
    """As a run.json of any format states them."""
    return Columns(**{name: value for name, value in pick(READING, settings).items() if value})


# ---- Experiments. --------------------------------------------------------------------------------


def todays_results(results: Json) -> Json:
    """A results.json, with what its release left unsaid."""
    # The first release had one baseline a row, and no intervals but ROUGE's.
    for label, entry in results.get("differences", {}).items():
        entry.setdefault("row", label)
    for row in results.get("exposure", {}).values():
        row.setdefault("against", {})
    # Nor did it store the fingerprints of its runs, so only their commands are known.
    inputs = results.get("inputs") or dict.fromkeys(results.get("commands") or ["unknown"], {})
    return results | {"inputs": inputs}
