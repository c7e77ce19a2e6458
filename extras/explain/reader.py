"""One model that has read one document, and how its tokens are spelled on the page."""

from dataclasses import replace

import torch
from torch import Tensor

from ...data import encode
from ...model import KeysValues, Transformer
from ...support import text_checks
from ...support.search_copy import for_search
from ...support.settings import Settings
from ...support.sizing import choose_machine
from ...support.summarizer import Summarizer

MOST_TOKENS = 256  # of a summary


def encode_once(model: Transformer, source: Tensor, source_mask: Tensor) -> None:
    """The page's eighty searches all read one document. So this copy of a model remembers it."""
    encoded = model.encode(source, source_mask)

    def remembered(source: Tensor, source_mask: Tensor) -> list[KeysValues]:
        def for_each_row(x: Tensor) -> Tensor:
            return x.expand(len(source), *x.shape[1:])

        return [KeysValues(*map(for_each_row, layer)) for layer in encoded]

    vars(model)["encode"] = remembered


class Reader:
    def __init__(self, summarizer: Summarizer, document: str, chosen: Settings) -> None:
        self.summarizer = summarizer
        self.tokenizer = tokenizer = summarizer.tokenizer
        self.search = summarizer.chosen_search(chosen, chosen.get("plain_search", False))
        limit = self.search.max_source_len
        text_checks.check_documents(tokenizer, [document], limit)
        [self.is_cut] = text_checks.are_cut(tokenizer, [document], limit)

        in_float32 = {**chosen, "precision": "fp32"}
        machine = choose_machine(summarizer.model.config, self.search, in_float32)
        self.source = torch.tensor([encode(tokenizer, document, limit)], device=machine.device)
        self.source_mask = torch.ones_like(self.source, dtype=torch.bool)
        self.model = for_search(summarizer.model, machine)
        encode_once(self.model, self.source, self.source_mask)
        self.control_names = {
            tokenizer.pad_id: "<pad>",
            tokenizer.eos_id: "</s>",
            tokenizer.unk_id: "<unk>",
            summarizer.mask_id: "<mask>",
            **dict.fromkeys(tokenizer.bos, "<s>"),
        }

    def ids(self, opening: str) -> list[int]:
        return self.summarizer.opening_ids(opening, replace(self.search, max_len=2 * MOST_TOKENS))

    def spelled(self, before: list[int], token: int) -> str:
        """What a token adds to the text, with its space. Part of a letter adds a dot."""
        if token in self.control_names:
            return " " + self.control_names[token]
        context = before[-4:]  # a letter is at most four bytes
        start = self.tokenizer.decode(context).rstrip("\ufffd")
        added = self.tokenizer.decode([*context, token])[len(start) :]
        return added.replace("\ufffd", "·").replace("\n", "↵")

    def word(self, before: list[int], token: int) -> str:
        return self.spelled(before, token).strip() or "␣"
