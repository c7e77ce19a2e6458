"""The commands, which print their results."""

import json
import shlex
import sys
from pathlib import Path

from .. import explain as view_of
from .. import export
from ..support.atomic import contents
from ..support.explain.page import check_page
from ..support.messages import UserError, notice, one_line
from ..support.scores import mean_rouge
from ..support.settings import choose, omit, pick
from .console import note, side_by_side
from .files import predictions, tables_out
from .files.columns import Columns
from .files.rows import Row
from .options import NAMES, READING, Flags, announce, spelled
from .runs import evaluating, models, publishing, training
from .runs.evaluating import Evaluation
from .runs.publishing import Origin
from .scoring import comparison, paper, tables


def train(typed: Flags) -> None:
    if evaluation := training.Job(typed).train_if_needed():
        show(evaluation, typed, paper.published(typed))


def evaluate(typed: Flags) -> None:
    show(evaluating.of_model(typed), typed, {})


def show(evaluation: Evaluation, typed: Flags, published: dict[str, dict[str, float]]) -> None:
    folder = publishing.publish(evaluation, typed)
    decoded = evaluation.decoded()
    for row, line in zip(evaluation.rows[:3], decoded["lines"], strict=False):
        texts = {"document": row.document, "reference": row.summary, "summary": line["prediction"]}
        print(side_by_side(texts), end="\n\n")
    if rows := evaluation.scored:
        ours = tables.labelled(f"this run ({len(rows)} rows)", decoded["metrics"])
        print(tables.table(ours | published | baselines(typed["dataset"], rows)))
    if evaluation.unfinished:
        print(evaluation.unfinished)
    if len(evaluation.run.record["code"]) > 1:
        print("Other code began this run, and --resume went on with it.")
    print(f"\nSaved in {folder}")


def baselines(dataset: str, rows: list[Row]) -> dict[str, dict[str, float]]:
    """For our own data sets, the scores that take no learning."""
    references = [row.references for row in rows]
    if dataset == "demo":  # what the templates alone are worth
        others = [row.summary for row in rows[1:] + rows[:1]]
        return {"other documents' summaries": mean_rouge(others, references, progress=False)}
    if dataset == "headlines":  # what copying is worth
        starts = [" ".join(row.document.split()[:12]) for row in rows]
        return {"the first twelve words": mean_rouge(starts, references, progress=False)}
    return {}


def summarize(typed: Flags) -> None:
    columns = choose(Columns(reads_summaries=False), typed)
    documents, table = tables_out.read(typed["files"], columns)
    output = Path(typed["output"]).expanduser() if typed["output"] else None
    if output:
        tables_out.check_output(output, table)
    searcher = evaluating.load_searcher("summarize", typed)
    announce(searcher.settings)
    summarizer = searcher.summarizer
    pools = summarizer.search_texts(documents, summarizer.search, searcher.machine)
    summaries = [summarizer.text(pool[0]) for pool in pools]
    if output:
        tables_out.write(output, table, summaries)
        print(output)
    else:
        print("\n".join(map(one_line, summaries)))


def explain(typed: Flags) -> None:
    output = Path(typed["output"]).expanduser()
    check_page(output)
    columns = choose(Columns(reads_summaries=False), typed)
    documents, _ = tables_out.read([typed["file"]], columns)
    if len(documents) > 1:
        notice(f"{typed['file']} has {len(documents)} documents, and this explains the first.")
    options = omit(READING, pick(NAMES["explain"], typed))
    summarizers = {one_line(name): models.load(name) for name in typed["model"]}
    about = {one_line(name): models.about(name) for name in typed["model"]}
    view = view_of(summarizers, documents[0], typed["summary"], about=about, **options)
    view.save(output)
    print(f"{view}\n\nSaved in {output}")


def score(typed: Flags) -> None:
    names = [name for name in (typed["predictions"], typed["against"]) if name]
    origins = {}
    for name in names:
        if origin := publishing.origin_of(Path(name)):
            origins[name] = origin
    check_comparable(origins)
    columns = choose(Columns(), typed)
    references = list(map(Path, typed["references"]))
    systems = []
    for name in names:
        documents = origins[name].documents() if references and name in origins else {}
        systems.append(predictions.read(Path(name), references, columns, documents))
    if len(systems) == 1:
        score_one(systems[0], typed["json"])
    else:
        score_pair(names, systems, origins.get(names[0]), typed["json"])
    tell = note if typed["json"] else print  # JSON must stand alone on standard output
    for name, origin in origins.items():
        tell(f"{name}: {origin}")


def check_comparable(origins: dict[str, Origin]) -> None:
    if len(origins) < 2:
        return
    (our_name, ours), (their_name, theirs) = origins.items()
    if ours.split != theirs.split:
        problem = f"{our_name} is of the {ours.split} split, and {their_name} of the {theirs.split}"
        raise UserError(f"{problem} split. Score both on one, with `evaluate --split`.")
    if differing := [name for name in ours.search if ours.search[name] != theirs.search.get(name)]:
        our_flags = shlex.join(spelled(pick(differing, ours.search)))
        their_flags = shlex.join(spelled(pick(differing, theirs.search)))
        notice(f"The searches differ too: {our_flags} against {their_flags}.")


def score_one(rows: comparison.Rows, as_json: bool) -> None:
    summaries = [row.text for row in rows]
    references = [row.references for row in rows]
    metrics = mean_rouge(summaries, references, progress=sys.stderr.isatty())
    if as_json:
        print(json.dumps(metrics))
    else:
        print(tables.table(tables.labelled(f"{len(rows)} rows", metrics)))


def score_pair(
    names: list[str], systems: list[comparison.Rows], origin: Origin | None, as_json: bool
) -> None:
    our_rows, their_rows = comparison.paired(systems[0], systems[1], names)
    ours = comparison.System(names[0], our_rows, comparison.by_row(our_rows))
    theirs = comparison.System(names[1], their_rows, comparison.by_row(their_rows))
    differences = (ours.scores - theirs.scores)[None]  # as of one seed
    found = comparison.intervals(differences, comparison.documents(our_rows, their_rows))
    if as_json:
        print(json.dumps(found))
        return
    documents = origin.documents() if origin else {}
    for place in comparison.farthest_apart(ours, theirs):
        print(side_by_side(comparison.example(place, [ours, theirs], documents)), end="\n\n")
    print(f"{ours.name} minus {theirs.name}, on {len(our_rows)} rows:")
    print(comparison.table(found))
    print(comparison.verdict(found, ours.name, theirs.name))


def convert(typed: Flags) -> None:
    folder = Path(typed["dest"]).expanduser()
    if contents(folder):
        raise UserError(f"{folder} is not empty, and is never overwritten. Name a new folder.")
    summarizer = models.load(typed["source"])
    if typed["to_hf"]:
        export(summarizer, folder)
    else:
        summarizer.save(folder)
    print(folder)
