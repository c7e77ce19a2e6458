"""The commands, which print their results."""

import json
from pathlib import Path

from .console import UserError, one_line
from .core import convert_weights
from .files import readers, tables_out
from .files.readers import Prediction
from .machine import hardware
from .runs import decoding, jobs, models
from .runs.folder import Run
from .scoring import comparison, paper, scores
from .settings import Flags, options_of
from .storage import STAGE, staged


def train(typed: Flags) -> None:
    if run := jobs.train(typed):
        show(run)


def evaluate(typed: Flags) -> None:
    show(jobs.evaluate(typed))


def summarize(typed: Flags) -> None:
    options = options_of(typed)
    device = hardware.choose_device(options.device)
    documents, records = tables_out.read(typed["files"], options)
    if output := typed["output"]:
        tables_out.check_output(Path(output).expanduser(), typed["files"], records)
    summarizer, settings = jobs.for_search("summarize", typed, device)
    jobs.announce(settings)
    summaries = decoding.summarize(summarizer, documents, settings)
    if output:
        tables_out.write(Path(output).expanduser(), records, summaries)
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
        print(json.dumps(metrics) if typed["json"] else table)
        return

    names, theirs = (typed["predictions"], typed["against"]), read(typed["against"])
    if not typed["references"]:  # text files are paired by the references that they share
        comparison.check_paired(ours, theirs, names)
    differences = comparison.paired_scores(ours) - comparison.paired_scores(theirs)
    found = comparison.intervals(differences[None])  # of one seed
    if typed["json"]:
        print(json.dumps(found))
    else:
        print(f"{names[0]} minus {names[1]}, on {len(differences)} rows:")
        print(f"{comparison.table(found)}\n{comparison.verdict(found, *names)}")


def convert(typed: Flags) -> None:
    folder = Path(typed["dest"] or ".").expanduser()
    if any(file.name != STAGE for file in folder.glob("*")):
        raise UserError(f"{folder} is not empty, and is never overwritten. Name a new folder.")
    summarizer = models.load(typed["source"])
    with staged(folder) as stage:
        if typed["to_hf"]:
            convert_weights.to_hf(summarizer.model, summarizer.tokenizer, summarizer.search, stage)
        else:
            summarizer.save(stage)
    print(folder)


def show(run: Run) -> None:
    predictions, metrics = run.results()
    for row, prediction in zip(run.rows[:3], predictions, strict=False):
        print(f"document:  {one_line(row.document[:4000].decode(errors='ignore'), 300)}")
        print(f"reference: {one_line(prediction.references[0], 400)}")
        print(f"summary:   {one_line(prediction.prediction, 400)}\n")
    if metrics:
        table = scores.labelled(f"this run ({len(predictions)} rows)", metrics)
        if published := paper.published_scores(run.settings):
            table["the paper (Table 1)"] = published
        if (
            run.settings["dataset"] == "demo"
        ):  # what knowing the templates, but not reading, is worth
            references = [prediction.references for prediction in predictions]
            others = [first for first, *_ in references[1:] + references[:1]]
            table["other documents' summaries"] = scores.rouge(others, references)
        print(scores.table(table))
    if caveat := run.caveat():
        print(caveat)
    print(f"\nSaved in {run.folder}")
