"""A result is a folder with a model's summaries of some rows, their scores, and what made them.

Each is made in a folder of its own under the run's trials/, where a stopped search goes on. A run's
first result then moves up into the run's folder, and is written there once. The one exception is
that the whole test split replaces a partial result, which goes back to trials/.
"""

import json
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..data import Row
from .devices import Machine
from .files import (
    Json,
    as_json,
    digest,
    locate,
    read_json,
    recover_and_list,
    unfinished_run,
    write_files,
)
from .flags import Options, search_settings, spelled
from .leakage import document_hash, scored_rows, unlearned
from .messages import UserError, print_status, reading, side_by_side
from .run import (
    RUN_FORMAT,
    Run,
    TrainingRun,
    folder_for,
    model_fingerprint,
    record_bytes,
    rows_fingerprint,
)
from .scores import labelled, mean_rouge, published_scores, score_table
from .settings import Settings, pick
from .summarizer import SEARCH, Summarizer

FILES_OF_RESULT = "predictions.jsonl", "metrics.json"
SEARCHED = "searched.jsonl"  # a line for each batch of an unfinished search


class EvaluationRun(Run):
    """The folder of `evaluate`, which is for one model and one data set."""

    command = "evaluate"

    def __init__(
        self, options: Options, machine: Machine, summarizer: Summarizer, rows: list[Row]
    ) -> None:
        super().__init__(options, machine)
        self.settings = search_settings(self.command, options, summarizer.search, machine)
        self.fingerprints = {"model": model_fingerprint(summarizer), "data": rows_fingerprint(rows)}
        self.to_summarize = rows[: options.limit]
        self.unfinished = unfinished_run(locate(options.model, weights=False))

        how = [options.split, options.limit, summarizer.search, machine.search_precision]
        key = [self.fingerprints, self.unfinished, how, options.code]
        folder = Path(options.out or folder_for(options.dataset, self.command, key)).expanduser()
        self.record = self.open(folder) or self.new_record()
        if self.record["format_version"] < RUN_FORMAT:
            from ..extras.old_formats import todays_evaluation

            self.record = todays_evaluation(self.record, self)
        before = self.record["fingerprints"]
        now = self.fingerprints
        if changed := [name for name in now if before.get(name) != now[name]]:
            problem = f"{folder} holds other results: the {' and the '.join(changed)} differed"
            raise UserError(f"{problem}. Name a new folder with --out.")


class Result:
    """What this model writes for the run's rows, with its search. It may be stored already."""

    def __init__(self, run: Run, summarizer: Summarizer) -> None:
        self.run = run
        self.summarizer = summarizer
        self.rows = run.to_summarize
        self.scored = scored_rows(self.rows, summarizer.learned, run.options.split)
        self.model_fingerprint = run.fingerprints.get("model") or model_fingerprint(summarizer)

    def name_under(self, code: str) -> str:
        """A hash of all that it rests on."""
        run = self.run
        rows = [run.options.split, rows_fingerprint(self.rows), [row.id for row in self.scored]]
        how = [self.summarizer.search, run.machine.search_precision, code]
        return digest([repr([self.model_fingerprint, rows, how])])[:8]

    @property
    def name(self) -> str:
        """With --resume, the user has said that the run's earlier code gives the same results."""
        run = self.run
        earlier_code = run.record["code"] if run.command == "train" else []
        for name in map(self.name_under, earlier_code):
            if self.folder_of(name).exists():
                return name
        return self.name_under(run.options.code)

    def folder_of(self, name: str) -> Path:
        run = self.run
        is_runs_own = run.record.get("result") == name and has_result(run.folder)
        return run.folder if is_runs_own else run.folder / "trials" / name

    @property
    def folder(self) -> Path:
        return self.folder_of(self.name)

    def is_finished(self) -> bool:
        return has_result(self.folder)

    def read(self) -> tuple[list[Json], dict[str, float]]:
        """The lines of predictions.jsonl, and metrics.json."""
        predictions, metrics = (self.folder / name for name in FILES_OF_RESULT)
        remedy = "Delete it, and the search will be made again"
        with reading(predictions, remedy):
            lines = list(map(json.loads, predictions.read_bytes().splitlines()))
            if len(lines) != len(self.rows):
                raise ValueError(f"it should have {len(self.rows)} lines")
        with reading(metrics, remedy):
            return lines, read_json(metrics)

    # ---- Making it. ------------------------------------------------------------------------------

    @contextmanager
    def in_progress(self) -> Iterator[Path]:
        """Lock the run's folder. Yields the search's journal, from which a stopped one goes on."""
        with self.run.locked():
            if not record_bytes(self.run.folder):
                self.run.update_record()
            journal = self.folder / SEARCHED
            yield journal
            journal.unlink()

    def to_score(self, summaries: list[str]) -> tuple[list[str], list[list[str]]]:
        """The summaries of the rows that are scored, and the references of those rows."""
        scored = set(self.scored)
        kept = [text for row, text in zip(self.rows, summaries, strict=True) if row in scored]
        return kept, [row.references for row in self.scored]

    def save(self, summaries: list[str], scores: dict[str, float]) -> None:
        lines = "".join(json.dumps(line) + "\n" for line in self.lines_of(summaries))
        files = {
            "run.json": as_json(self.run.record_with(**self.provenance())),
            "predictions.jsonl": lines.encode(),
            "metrics.json": as_json(scores | self.caveats()),
        }
        write_files(self.folder, files)

    def lines_of(self, summaries: list[str]) -> Iterator[Json]:
        scored = set(self.scored)
        first_ids: dict[str, str] = {}  # of each document, by its hash
        for row, summary in zip(self.rows, summaries, strict=True):
            line: Json = {"id": row.id, "prediction": summary, "reference": row.summary}
            if len(row.references) > 1:
                line["references"] = row.references
            first_id = first_ids.setdefault(document_hash(row.document), row.id)
            if first_id != row.id:
                line["same_document_as"] = first_id
            if row.references and row not in scored:
                line["learned"] = True
            yield line

    def caveats(self) -> dict[str, float]:
        """What a reader of the scores must know: rows that were learned, a run left unfinished."""
        caveats: dict[str, float] = {}
        rows = [row for row in self.rows if row.references]
        if learned := len(rows) - len(unlearned(rows, self.summarizer.learned)):
            fate = "scored" if self.run.options.split == "train" else "left_out"
            caveats["rows"] = len(self.scored)
            caveats[f"learned_rows_{fate}"] = learned
        if self.run.unfinished:
            caveats |= self.run.unfinished._asdict()
        return caveats

    def provenance(self) -> Json:
        """The entries of run.json that say what made the result beside it."""
        run = self.run
        entries = run.environment()
        entries["settings"] = run.settings | pick(SEARCH, vars(self.summarizer.search))
        if run.command == "evaluate":
            entries["code"] = [run.options.code]
        entries["result"] = self.name
        entries["decoded"] = rows_fingerprint(self.rows)
        entries["search_precision"] = run.machine.search_precision
        return entries

    # ---- Making it the run's own, and showing it. ------------------------------------------------

    def publish(self) -> None:
        run, trial = self.run, self.folder
        if isinstance(run, TrainingRun):
            run.record_code()
        if trial == run.folder:
            print_status(f"{run.folder} is finished. These are its results.")
            return
        completes = is_whole_test(run.settings) and not is_whole_test(run.record["settings"])
        if has_result(run.folder) and not completes:
            print_status(
                f"This is a trial. {run.folder} keeps its own result, of {in_words(run.record)}."
            )
            return
        with run.locked():
            if has_result(run.folder):
                earlier = run.folder / "trials" / run.record.get("result", "first")
                write_files(earlier, {"run.json": as_json(run.record), **files_of(run.folder)})
                print_status(f"This replaces the run's partial result, which is now in {earlier}.")
            if isinstance(run, TrainingRun):  # its model is to search as its result was searched
                search = as_json(self.summarizer.search_json())
                write_files(run.model_folder, {"search.json": search})
            run.update_record(files_of(trial), **self.provenance())
            shutil.rmtree(trial)
            with suppress(OSError):
                trial.parent.rmdir()  # if it is now empty

    def show(self) -> None:
        """Print three examples, and the scores."""
        run, options = self.run, self.run.options
        lines, scores = self.read()
        for row, line in zip(self.rows[:3], lines, strict=False):
            texts = {"document": row.document, "reference": row.summary}
            print(side_by_side(texts | {"summary": line["prediction"]}), end="\n\n")
        if self.scored:
            table = labelled(f"this run ({len(self.scored)} rows)", scores)
            if options.is_papers_recipe:
                table |= published_scores(options.dataset, options.model, options.method_name)
            if options.dataset in ("demo", "headlines"):
                from ..extras.small_runs import baselines

                table |= baselines(options.dataset, self.scored)
            print(score_table(table))
        if run.unfinished:
            print(run.unfinished)
        if len(run.record["code"]) > 1:
            print("Other code made all or part of this run, and --resume kept it.")
        print(f"\nSaved in {self.folder}")


def has_result(folder: Path) -> bool:
    return recover_and_list(folder).issuperset(FILES_OF_RESULT)


def files_of(result_folder: Path) -> dict[str, bytes]:
    return {name: (result_folder / name).read_bytes() for name in FILES_OF_RESULT}


def is_whole_test(settings: Settings) -> bool:
    return settings["split"] in ("test", "all") and not settings["limit"]


def in_words(record: Json) -> str:
    """Which rows a result is of, and how they were searched."""
    settings = record["settings"]
    search = shlex.join(spelled(pick(SEARCH, settings)))
    limit = settings.get("limit")
    rows = "the whole file" if settings["split"] == "all" else f"the {settings['split']} split"
    return f"the first {limit} rows of {rows}, with {search}" if limit else f"{rows}, with {search}"


def summarize_and_score(result: Result) -> None:
    """The last step of `main` in rteafor.py, for `evaluate` and the experiments."""
    if result.is_finished():
        return
    with result.in_progress() as journal:
        documents = [row.document for row in result.rows]
        machine = result.run.machine
        summaries = result.summarizer.search_texts(documents, machine, journal)
        result.save(summaries, mean_rouge(*result.to_score(summaries)))
