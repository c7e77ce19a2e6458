"""All that the page shows, from the real model and the real search. It is computed beforehand."""

from collections.abc import Mapping
from typing import Any

import torch

from ...support.devices import own_random_numbers
from ...support.messages import UserError, named, progress_bar
from ...support.settings import Settings, check_keywords
from ...support.summarizer import SEARCH, Summarizer
from ...support.text_checks import as_text
from . import changes
from .contents import ModelFigures
from .page import View
from .reader import Reader
from .steps import RecordedSearch
from .views import Equations, TwoViews

MOST_SHOWN = 20_000  # characters of the document
OTHER_KEYWORDS = ["about", "mistakes", "device", "progress", "plain_search"]


@torch.no_grad()
def explained(
    given: object, document: object, summary: object, equations: Equations, chosen: Settings
) -> View:
    check_keywords(chosen, [*SEARCH, "alpha", "beta", "seed", *OTHER_KEYWORDS])
    about = texts_by_name(chosen, "about")
    mistakes = texts_by_name(chosen, "mistakes")
    document = as_text(document, "document")
    if not document.strip():
        raise UserError("The document is empty. Give one that has text.")
    readers = {name: Reader(x, document, chosen) for name, x in by_name(given).items()}
    searches = {name: RecordedSearch(reader) for name, reader in readers.items()}
    first = next(iter(readers))

    summary = searches[first].written if summary is None else as_text(summary, "summary").strip()
    if not changes.WORD.search(summary):
        raise UserError(f"The summary has no words. Give one with {named('summary')}.")
    with own_random_numbers():
        views = {name: TwoViews(reader, summary, equations) for name, reader in readers.items()}
    words = changes.changeable_words(views[first], document, summary, mistakes)

    models = {}
    total = len(readers) * sum(len(word["choices"]) for word in words)
    with progress_bar("explaining", total, chosen.get("progress", True), delay=2) as bar:
        for name, reader in readers.items():
            models[name] = ModelFigures(
                about=about.get(name) or describe(reader.summarizer),
                tokens=views[name].tokens(),
                loss=views[name].loss(),
                changes=changes.outcomes(reader, summary, words, bar.update),
                steps=searches[name].steps,
                first_shown=min(searches[name].plain_overtakings, default=1),
                written=searches[name].written,
                search=vars(reader.search),
            )
    limits = limits_of(readers, document, summary)
    opening = changes.first_shown(words, models[first]["changes"])
    return View(document[:MOST_SHOWN], summary, equations.alpha, words, opening, models, limits)


def texts_by_name(chosen: Settings, keyword: str) -> Mapping[str, str]:
    given = chosen.get(keyword, {})
    if not isinstance(given, Mapping):
        raise UserError(f"`{keyword}` is {given!r:.60}. Give a dict of strings.")
    return {str(name): as_text(text, keyword) for name, text in given.items()}


def describe(summarizer: Summarizer) -> str:
    model = summarizer.model
    millions = sum(weight.numel() for weight in model.parameters()) / 1e6
    size = f"A {model.config.family.upper()} model with {millions:.3g} million weights."
    if summarizer.learned:
        return f"{size} It has been trained here on pairs of documents and summaries."
    return f"{size} It has not been trained here."


def by_name(given: object) -> dict[str, Summarizer]:
    summarizers: Mapping[object, Any] = (
        given if isinstance(given, Mapping) else {"the model": given}
    )
    if not summarizers or not all(isinstance(x, Summarizer) for x in summarizers.values()):
        raise UserError("Give a summarizer, as `rteafor.load` returns, or a dict of named ones.")
    return {str(name): summarizer for name, summarizer in summarizers.items()}


def limits_of(readers: dict[str, Reader], document: str, summary: str) -> list[str]:
    """What the page leaves out."""
    limits = []
    if len(changes.WORD.findall(summary)) > changes.MOST_WORDS:
        limits.append(f"Only the first {changes.MOST_WORDS} words can be changed.")
    if len(document) > MOST_SHOWN:
        limits.append(f"The first {MOST_SHOWN:,} characters are shown.")
    for name, reader in readers.items():
        if reader.is_cut:
            length = reader.search.max_source_len
            limits.append(f"{name} reads only the document's first {length} tokens.")
    return limits
