"""Summarizer.stream, with progress and with a word on whatever looks wrong."""

from collections.abc import Sequence

from ..console import explained, note, progress
from ..core import Summarizer
from ..settings import Flags


def summarize(summarizer: Summarizer, documents: Sequence[str], settings: Flags) -> list[str]:
    machine = {name: settings[name] for name in ("device", "precision", "decode_batch")}
    found = []
    with explained(), progress("decoding", len(documents), "document") as bar:
        for summary in summarizer.stream(documents, **machine):
            found.append(summary)
            bar.update()

    rows, bos = len(found), summarizer.tokenizer.bos
    filled = sum(bool(document.strip()) for document in documents)
    if cut := sum(summary.source.truncated for summary in found if summary.ids):
        note(
            f"{cut} of {filled} documents ({cut / filled:.1%}) are truncated to "
            f"{summarizer.search.max_source_len} tokens (--max-source-len)."
        )
    if doubled := sum(summary.ids[:2] == 2 * bos for summary in found if bos):
        note(
            f"Warning: {doubled} of {rows} summaries begin with a second <s>. A bart-large does so "
            "if <s> was among its labels. Train it again."
        )
    if blank := sum(bool(summary.ids) and not summary.text for summary in found):
        note(
            f"Warning: {blank} of {rows} summaries came out empty: the model wrote only control "
            "tokens. Train it for longer or at a lower --lr, or set --min-len."
        )
    return [summary.text for summary in sorted(found)]
