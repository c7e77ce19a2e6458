"""The commands, which print their results."""

import json
from pathlib import Path

from .console import UserError, one_line, side_by_side
from .core import Summarizer, convert_weights, model
from .files import readers, tables_out
from .files.readers import Prediction
from .machine import hardware
from .runs import evaluating, identity, models, training
from .runs.folder import Run
from .scoring import comparison, scores
from .settings import Flags, announce, options_of
from .storage import destination, writing


def train(typed: Flags) -> None:
    if run := training.train(typed):
        show(run)


def evaluate(typed: Flags) -> None:
    show(evaluating.evaluate(typed))


def summarize(typed: Flags) -> None:
    options = options_of(typed)
    device = hardware.choose_device(options.device)
    documents, records = tables_out.read(typed["files"], options)
    if output := typed["output"]:
        tables_out.check_output(destination(output), typed["files"], records)
    summarizer, settings = evaluating.for_search("summarize", typed, device)
    announce(settings)
    summaries = evaluating.summarize(summarizer, documents, settings)
    if output:
        tables_out.write(destination(output), records, summaries)
    print(*[output] if output else map(one_line, summaries), sep="\n")


def score(typed: Flags) -> None:
    def read(name: str) -> list[Prediction]:
        references = list(map(Path, typed["references"]))
        rows = readers.read_predictions(Path(name), references, typed["encoding"])
        if not any(map(comparison.references, rows)):
            raise UserError(f"{name} has no references, so there is nothing to score. Add them.")
        return rows

    ours = read(typed["predictions"])
    if typed["against"] is None:
        metrics = scores.rouge([row.prediction for row in ours], [row.references for row in ours])
        table = scores.table(scores.labelled(f"{len(ours)} rows", metrics))
        return print(json.dumps(metrics) if typed["json"] else table)

    names, theirs = (typed["predictions"], typed["against"]), read(typed["against"])
    if not typed["references"]:  # text files are paired by the references that they share
        comparison.check_paired(ours, theirs, names)
    by_row = comparison.paired_scores(ours), comparison.paired_scores(theirs)
    found = comparison.intervals((by_row[0] - by_row[1])[None])  # of one seed
    if typed["json"]:
        return print(json.dumps(found))
    systems = list(zip(names, (ours, theirs), by_row, strict=True))
    for row in comparison.farthest_apart(systems, evaluating.documents_of(Path(names[0]))):
        print(side_by_side(row), end="\n\n")
    print(f"{names[0]} minus {names[1]}, on {len(by_row[0])} rows:")
    print(f"{comparison.table(found)}\n{comparison.verdict(found, *names)}")


def convert(typed: Flags) -> None:
    folder = destination(typed["dest"] or ".")
    if model.contents(folder):
        raise UserError(f"{folder} is not empty, and is never overwritten. Name a new folder.")
    summarizer = models.load(typed["source"])
    with writing(folder):
        (convert_weights.export if typed["to_hf"] else Summarizer.save)(summarizer, folder)
    print(folder)


def show(run: Run) -> None:
    predictions, metrics = run.results()
    for row, prediction in zip(run.rows[:3], predictions, strict=False):
        texts = {"document": row.document[:4000].decode(errors="ignore")}
        texts |= {"reference": prediction.references[0], "summary": prediction.prediction}
        print(side_by_side(texts), end="\n\n")
    if metrics:
        table = scores.labelled(f"this run ({len(predictions)} rows)", metrics)
        if published := identity.published_scores(run.settings):
            table["the paper (Table 1)"] = published
        references = [prediction.references for prediction in predictions]
        if run.settings["dataset"] == "demo":  # what the templates alone are worth
            others = [first for first, *_ in references[1:] + references[:1]]
            table["other documents' summaries"] = scores.rouge(others, references)
        if run.settings["preset"] == "headlines":  # what copying, without learning, is worth
            starts = [" ".join(row.document.decode().split()[:12]) for row in run.rows]
            table["the first twelve words"] = scores.rouge(starts, references)
        print(scores.table(table))
    if caveat := run.caveat():
        print(caveat)
    print(f"\nSaved in {run.folder}")
