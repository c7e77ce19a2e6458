"""Documents in, summaries out, in the order given."""

from collections.abc import Sequence

import torch

from .console import note, progress
from .core import beam, data
from .hardware import ready_for_search
from .models import Summarizer
from .settings import Settings


def summarize(summarizer: Summarizer, documents: Sequence[str], settings: Settings) -> list[str]:
    """A summary for each document. The model is left fit only for search."""
    model, tokenizer, search = summarizer
    device = torch.device(settings.device)
    ready_for_search(model, settings)

    rows = [row for row, document in enumerate(documents) if document.strip()]
    if empty := len(documents) - len(rows):
        note(
            f"Warning: {empty} of {len(documents)} documents are empty, and so are their summaries."
        )
    sources = [data.encode(tokenizer, documents[row], search.max_source_len) for row in rows]
    if cut := sum(source.truncated for source in sources):
        note(
            f"{cut} of {len(rows)} documents ({cut / len(rows):.1%}) are truncated to "
            f"{search.max_source_len} tokens (--max-source-len)."
        )

    summaries = [""] * len(documents)
    ids = [source.ids for source in sources]
    batches = data.source_batches(ids, settings.decode_batch, tokenizer.pad_id)
    with progress("decoding", len(rows), "document") as bar:
        for indices, source, mask in batches:
            found = beam.beam_search(model, source.to(device), mask.to(device), search)
            for index, tokens in zip(indices, found, strict=True):
                summaries[rows[index]] = tokenizer.decode(tokens).strip()
            bar.update(len(indices))
    return summaries
