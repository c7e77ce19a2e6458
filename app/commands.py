"""The commands, which print their results."""

import json
import sys
from pathlib import Path

from .. import Summarizer, export, rouge
from .. import explain as view_of
from ..support.atomic import contents
from ..support.explain.page import check_page
from ..support.messages import UserError, notice, one_line
from ..support.settings import choose, pick
from .console import side_by_side
from .files import predictions, tables_out
from .files.columns import Columns
from .options import NAMES, READING, Flags, announce
from .runs import evaluating, models, training
from .scoring import comparison, paper, tables


def train(typed: Flags) -> None:
    if evaluation := training.Job(typed).finish():
        show(evaluation, paper.published(typed))


def evaluate(typed: Flags) -> None:
    show(evaluating.of_model(typed), {})


def show(evaluation: evaluating.Evaluation, table: dict[str, dict[str, float]]) -> None:
    found, metrics = evaluation.publish()
    for row, one in zip(evaluation.rows[:3], found, strict=False):
        texts = {"document": row.document, "reference": row.summary, "summary": one.text}
        print(side_by_side(texts), end="\n\n")
    if rows := evaluation.scored:
        table = tables.labelled(f"this run ({len(rows)} rows)", metrics) | table
        dataset, references = evaluation.run.settings["dataset"], [row.summary for row in rows]
        if dataset == "demo":  # what the templates alone are worth
            table["other documents' summaries"] = rouge(references[1:] + references[:1], references)
        if dataset == "headlines":  # what copying, without learning, is worth
            starts = [" ".join(row.document.split()[:12]) for row in rows]
            table["the first twelve words"] = rouge(starts, references)
        print(tables.table(table))
    if len(evaluation.run.record["code"]) > 1:
        print("Other code began this run, and --resume went on with it.")
    print(f"\nSaved in {evaluation.run.folder}")


def summarize(typed: Flags) -> None:
    columns = choose(Columns(reads_summaries=False), typed)
    documents, records = tables_out.read(typed["files"], columns)
    if output := typed["output"] and Path(typed["output"]).expanduser():
        tables_out.check_output(output, records)
    summarizer, machine, settings = evaluating.for_search("summarize", typed)
    announce(settings)
    summaries = evaluating.summarize(summarizer, documents, machine)
    if output:
        tables_out.write(output, records, summaries)
    print(*[output] if output else map(one_line, summaries), sep="\n")


def explain(typed: Flags) -> None:
    columns, output = choose(Columns(reads_summaries=False), typed), Path(typed["output"])
    check_page(output := output.expanduser())
    document, *others = tables_out.read([typed["file"]], columns)[0]
    if others:
        notice(f"{typed['file']} has {1 + len(others)} documents, and this explains the first.")
    options = pick(set(NAMES["explain"]) - set(READING), typed)
    summarizers = {one_line(name): models.load(name) for name in typed["model"]}
    view = view_of(summarizers, document, typed["summary"], **options)
    view.save(output)
    print(f"{view}\n\nSaved in {output}")


def score(typed: Flags) -> None:
    names = list(filter(None, [typed["predictions"], typed["against"]]))
    references, columns = list(map(Path, typed["references"])), choose(Columns(), typed)
    systems = [predictions.read(Path(name), references, columns) for name in names]
    if len(systems) == 1:
        [rows], progress = systems, sys.stderr.isatty()
        metrics = rouge([row.text for row in rows], [row.references for row in rows], progress)
        table = tables.table(tables.labelled(f"{len(rows)} rows", metrics))
        return print(json.dumps(metrics) if typed["json"] else table)

    ours, theirs = comparison.paired(systems[0], systems[1], names)
    scores = comparison.by_row(ours), comparison.by_row(theirs)
    found = comparison.intervals((scores[0] - scores[1])[None], comparison.documents(ours, theirs))
    if typed["json"]:
        return print(json.dumps(found))
    documents = evaluating.documents_of(Path(names[0]))
    for row in comparison.farthest_apart(names, (ours, theirs), scores, documents):
        print(side_by_side(row), end="\n\n")
    print(f"{names[0]} minus {names[1]}, on {len(ours)} rows:")
    print(f"{comparison.table(found)}\n{comparison.verdict(found, *names)}")


def convert(typed: Flags) -> None:
    if contents(folder := Path(typed["dest"]).expanduser()):
        raise UserError(f"{folder} is not empty, and is never overwritten. Name a new folder.")
    (export if typed["to_hf"] else Summarizer.save)(models.load(typed["source"]), folder)
    print(folder)
