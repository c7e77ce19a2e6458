"""The commands `summarize`, `explain` and `score`."""

import json
import shlex
import sys
from pathlib import Path

from rteafor import load_to_search

from ..convert_weights import load
from ..data import Row
from ..support.flags import NAMES, READING, Flags, announce, search_settings, spelled
from ..support.leakage import unlearned
from ..support.messages import UserError, notice, one_line, print_status, side_by_side
from ..support.scores import labelled, mean_rouge, score_table
from ..support.settings import choose, omit, pick
from . import comparison, library
from .explain.page import check_page
from .origins import Origin, about_model, origin_of
from .tables import predictions, tables_out
from .tables.columns import Columns
from .tables.predictions import LEARNED
from .tables.tables_out import Cells


def summarize(typed: Flags) -> None:
    columns = choose(Columns(reads_summaries=False), typed)
    documents, table = tables_out.read(typed["files"], columns)
    output = Path(typed["output"]).expanduser() if typed["output"] else None
    if output:
        tables_out.check_output(output, table)
    options, summarizer, machine = load_to_search(typed)
    announce(search_settings("summarize", options, summarizer.search, machine))
    summaries = summarizer.search_texts(documents, machine)
    learned = are_learned(documents, table, summarizer.learned)
    if any(learned):
        notice(f"The model has learned {sum(learned)} of these {len(learned)} rows.")
    if any(learned) or LEARNED in tables_out.header_of(table):  # another model may have marked it
        table = [cells | {LEARNED: x} for cells, x in zip(table, learned, strict=True)]
    if output:
        tables_out.write(output, table, summaries)
        print(output)
    else:
        print("\n".join(map(one_line, summaries)))


def are_learned(documents: list[str], table: list[Cells], hashes: set[str]) -> list[bool]:
    """So that `score` can leave them out. Any other text in a row may be its reference."""
    rows = []
    for document, cells in zip(documents, table, strict=True):
        texts = [cell for cell in cells.values() if isinstance(cell, str) and cell != document]
        lists = [list(map(str, cell)) for cell in cells.values() if isinstance(cell, list)]
        texts += [text for listed in lists for text in (*listed, " ".join(listed))]
        rows.append(Row("", document, tuple(texts)))
    new = set(unlearned(rows, hashes))
    return [row not in new for row in rows]


def explain(typed: Flags) -> None:
    output = Path(typed["output"]).expanduser()
    check_page(output)
    columns = choose(Columns(reads_summaries=False), typed)
    documents, _ = tables_out.read([typed["file"]], columns)
    if len(documents) > 1:
        notice(f"{typed['file']} has {len(documents)} documents, and this explains the first.")
    options = omit(READING, pick(NAMES["explain"], typed))
    summarizers = {one_line(name): load(name, mapped=True) for name in typed["model"]}
    about = {one_line(name): about_model(name) for name in typed["model"]}
    view = library.explain(summarizers, documents[0], typed["summary"], about=about, **options)
    view.save(output)
    print(f"{view}\n\nSaved in {output}")


def score(typed: Flags) -> None:
    names = [name for name in (typed["predictions"], typed["against"]) if name]
    origins = {}
    for name in names:
        if origin := origin_of(Path(name)):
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
    tell = print_status if typed["json"] else print  # JSON must stand alone on standard output
    for name, origin in origins.items():
        tell(f"{name}: {origin}")


def check_comparable(origins: dict[str, Origin]) -> None:
    if len(origins) < 2:
        return
    (our_name, ours), (their_name, theirs) = origins.items()
    if ours.split != theirs.split and "all" not in (ours.split, theirs.split):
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
        print(score_table(labelled(f"{len(rows)} rows", metrics)))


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


OTHER_COMMANDS = {"summarize": summarize, "explain": explain, "score": score}
