"""All that the page shows, from the real model and the real search. It is computed beforehand."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from difflib import SequenceMatcher
from functools import cached_property
from math import inf
from typing import Any, NamedTuple

import regex
import torch
from torch import Tensor

from ...beam import Step, beam_search, block_repeats
from ...data import Batcher, encode, pad
from ...model import KeysValues
from .. import text_checks
from ..devices import for_search, own_random_numbers
from ..inputs import as_text
from ..messages import UserError, named, progress_bar
from ..scores import WORD as LETTERS
from ..settings import SEARCH, check_keywords
from ..sizing import choose_machine
from ..summarizer import Summarizer
from .page import View

MOST_TOKENS = 256  # of a summary
MOST_WORDS = 16  # that can be changed, since each costs five searches
MOST_WRITTEN = 24  # tokens after a changed word
MOST_SHOWN = 20_000  # characters of the document
WORD = regex.compile(rf"(?:{LETTERS.pattern})(?:['’]\p{{L}}+)?", regex.V1)  # with its "'s"
CUT = " …"
Data = dict[str, Any]


class Equations(NamedTuple):
    """From rteafor.py."""

    mask_tokens: Callable[..., Tensor]
    loss: Callable[..., Any]
    alpha: float
    seed: int


class Reader:
    """One model, which has read the document once."""

    def __init__(self, summarizer: Summarizer, document: str, chosen: Data) -> None:
        self.summarizer, self.tokenizer, t = summarizer, summarizer.tokenizer, summarizer.tokenizer
        self.search = summarizer.chosen_search(chosen, chosen.get("plain_search", False))
        machine = choose_machine(
            summarizer.model.config, self.search, chosen | {"precision": "fp32"}
        )
        self.model, limit = for_search(summarizer.model, machine), self.search.max_source_len
        text_checks.check_documents(t, [document], limit)
        self.is_cut = text_checks.is_cut(t, document, limit)
        self.source = torch.tensor([encode(t, document, limit)], device=machine.device)
        self.sources = self.model.encode(self.source, self.source >= 0)
        vars(self.model)["encode"] = self.encoded  # on our own copy
        self.names = {t.pad_id: "<pad>", t.eos_id: "</s>", t.unk_id: "<unk>"}
        self.names |= {summarizer.mask_id: "<mask>", **dict.fromkeys(t.bos, "<s>")}

    def encoded(self, source: Tensor, _: Tensor) -> list[KeysValues]:
        """Every row of every search reads the same document."""
        return [KeysValues(*(x.expand(len(source), -1, -1, -1) for x in kv)) for kv in self.sources]

    def spelled(self, before: list[int], token: int) -> str:
        """What a token adds to the text, with its space. Part of a letter adds a dot."""
        if token in self.names:
            return " " + self.names[token]
        start = self.tokenizer.decode(before[-4:]).rstrip("\ufffd")
        added = self.tokenizer.decode([*before[-4:], token])[len(start) :]
        return added.replace("\ufffd", "·").replace("\n", "↵")

    def word(self, before: list[int], token: int) -> str:
        return self.spelled(before, token).strip() or "␣"

    def two_views(self, summary: str, equations: Equations) -> Data:
        room = min(MOST_TOKENS, self.model.config.max_positions)
        batcher = Batcher(self.tokenizer, self.model.config.start_id, 3, room + 1, 0)
        _, _, prefix, labels, _ = batcher.collate([batcher.example("", summary)])
        if labels.size(1) > room:
            raise UserError(f"The summary is over the limit of {room} tokens. Shorten it.")
        torch.manual_seed(equations.seed)
        masked = equations.mask_tokens(prefix, self.summarizer.mask_id, keep=self.summarizer.keep)
        views = torch.stack([prefix, masked], dim=1).to(self.source)
        self.logits = logits = self.model.decode(self.sources, views)[0].float().cpu()  # (2, T, V)

        true, tokens = prefix[0].tolist(), []
        for i in range(len(self.tokenizer.bos), len(true)):
            label, before = int(labels[0, i]), true[: i + 1]
            chances = (log_probs := logits[:, i].log_softmax(-1)).exp()
            shown = self.word(true[:i], true[i]) if i else "<start>"
            token: Data = {"label": self.word(before, label), "id": label, "true": shown}
            token["masked"] = shown if masked[0, i] == true[i] else "<mask>"
            token["p"], token["q"] = chances[:, label].tolist()
            token["nll_p"], token["nll_q"] = log_probs[:, label].neg().tolist()
            token["kl"] = float(equations.loss(*logits[:, None, [i]], labels[:, [i]]).kl)
            tops = chances.topk(5).indices.tolist()
            bars = {x: [self.word(before, x), *chances[:, x].tolist()] for x in tops[0] + tops[1]}
            token["top_p"] = [(bars[x][0], bars[x][1]) for x in tops[0]]
            token["top_q"] = [(bars[x][0], bars[x][2]) for x in tops[1]]
            tokens.append(token | {"bars": list(bars.values())})
        loss = equations.loss(*logits[:, None], labels, equations.alpha, label_smoothing=0)
        return {"tokens": tokens, "loss": {name: float(x) for name, x in loss._asdict().items()}}

    def runners_up(self, before: str, word: str) -> list[str]:
        """The likeliest other words after the true prefix."""
        ids = self.ids(before)
        place = min(len(ids) - len(self.ids("")) + len(self.tokenizer.bos), self.logits.size(1) - 1)
        found = [self.spelled(ids, x) for x in self.logits[0, place].topk(50).indices.tolist()]
        found = [x.strip() for x in found if x.startswith(" ") == before[-1:].isspace()]
        others = [x for x in found if WORD.fullmatch(x) and not word.lower().startswith(x.lower())]
        return list(dict.fromkeys(others))[:2]

    def ids(self, text: str) -> list[int]:
        return self.summarizer.prefix_ids(text, replace(self.search, max_len=2 * MOST_TOKENS))

    def go_on(self, prefixes: list[list[int]]) -> list[str]:
        """What a greedy search writes after each, up to MOST_WRITTEN tokens."""
        longest = min(1 + max(map(len, prefixes)) + MOST_WRITTEN, self.model.config.max_positions)
        search = replace(self.search, beam_size=1, min_len=0, max_len=longest, forced_eos=None)
        source, texts = self.source.expand(len(prefixes), -1), []
        decode, eos = self.tokenizer.decode, self.tokenizer.eos_id
        pools = beam_search(self.model, source, source >= 0, search, pad(prefixes, -1).to(source))
        for prefix, [(ids, _)] in zip(prefixes, pools, strict=True):
            ids = ids[: len(prefix) + MOST_WRITTEN]
            texts.append(decode(ids)[len(decode(prefix)) :] + CUT * (ids[-1] != eos))
        return texts

    def changes(self, summary: str, words: list[Data], tick: Callable[[int], Any]) -> list[Any]:
        """For each word and each choice, how the model goes on, in parts that changed or not."""
        prefixes = []
        for word in words:
            for choice in word["choices"]:
                before, is_mask = summary[: word["start"]], choice["kind"] == "mask"
                masks = [self.summarizer.mask_id] * is_mask
                prefixes.append(self.ids(before + choice["text"] * (not is_mask)) + masks)
        texts: list[str] = []
        for start in range(0, len(prefixes), 20):
            texts += self.go_on(prefixes[start : start + 20])
            tick(len(texts) - start)
        found = [[texts.pop(0) for _ in word["choices"]] for word in words]
        return [[marked(row[0], text) for text in row] for row in found]

    @cached_property
    def steps(self) -> Data:
        """Each candidate names the beam of the step before that it extends, and adds a word."""
        steps, beams, scores = [], [[self.model.config.start_id]], [0.0]

        def watch(step: Step) -> None:
            nonlocal beams, scores
            rows, totals, kept = (x[0].tolist() for x in (step.candidates, step.scores, step.kept))
            padded = zip(step.pool[0].tolist(), step.pool_scores[0].tolist(), strict=True)
            pool = {tuple(x for x in row if x >= 0): score for row, score in padded if score > -inf}
            is_last = len(rows[0]) == self.search.max_len
            kept = [i for i in kept if totals[i] > -inf and not is_last]
            candidates = [
                {"beam": beams.index(row[:-1]), "word": self.spelled(row[:-1], row[-1])}
                | {"score": total, "pooled": pool.get(tuple(row)), "kept": i in kept}
                for i, (row, total) in enumerate(zip(rows, totals, strict=True))
                if total > -inf
            ]
            log_probs = step.logits[:1, : len(beams)].float().log_softmax(-1).cpu()
            bans = torch.zeros_like(log_probs)
            block_repeats(bans, torch.tensor([beams]), self.search.no_repeat_ngram)
            would_be = log_probs[0] + torch.tensor(scores)[:, None]
            banned = [
                {"beam": k, "word": self.spelled(beams[k], x), "score": float(would_be[k, x])}
                for k, x in bans[0].nonzero().tolist()
            ]
            steps.append({"candidates": candidates, "banned": banned})
            beams, scores = [rows[i] for i in kept], [totals[i] for i in kept]

        [pool] = beam_search(self.model, self.source, self.source >= 0, self.search, watch=watch)
        if not pool:
            raise UserError("The model's predictions are not finite. Use an earlier save.")
        written = self.summarizer.text(pool[0])
        return {"steps": steps, "written": written, "search": vars(self.search)}


def marked(usual: str, text: str) -> list[tuple[str, str]]:
    """The text in parts: the "same" as the usual one's, "new", or "lost" from it."""
    old, new = (regex.findall(r"\s*\w+|\s*\S", x.removesuffix(CUT)) for x in (usual, text))
    kinds = {"equal": "same", "delete": "lost", "insert": "new", "replace": "new"}
    parts = []
    for kind, a, b, c, d in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if kind == "delete" and c == len(new) and text.endswith(CUT):  # we stopped it first
            continue
        is_beyond = a == len(old) and usual.endswith(CUT)
        parts.append(("".join(new[c:d] or old[a:b]), "same" if is_beyond else kinds[kind]))
    return parts + [(CUT, "same")] * text.endswith(CUT)


def wrong_word(document: str, summary: str, word: str, place: int) -> list[str]:
    """A word of the document, at best one that looks like this one and is not in the summary."""
    others = [x for x in dict.fromkeys(WORD.findall(document[:2000])) if x.lower() != word.lower()]
    new = [x for x in others if x.lower() not in summary.lower() and len(x) > 3]
    alike = [x for x in new if (x[0].isupper(), x.isdigit()) == (word[0].isupper(), word.isdigit())]
    return [(found := alike or new or others)[7 * place % len(found)]] if others else []


@torch.no_grad()
def explained(given: Any, document: Any, summary: Any, equations: Equations, **chosen: Any) -> View:
    check_keywords(chosen, [*SEARCH, "alpha", "beta", "seed", "device", "progress", "plain_search"])
    summarizers = dict(given) if isinstance(given, Mapping) else {"the model": given}
    if not summarizers or not all(isinstance(x, Summarizer) for x in summarizers.values()):
        raise UserError("Give a summarizer, as `rteafor.load` returns, or a dict of named ones.")
    if not (document := as_text(document, "document")).strip():
        raise UserError("The document is empty. Give one that has text.")
    readers = {str(x): Reader(summarizers[x], document, chosen) for x in summarizers}
    first = next(iter(readers.values()))
    summary = first.steps["written"] if summary is None else as_text(summary, "summary").strip()
    if not WORD.search(summary):
        raise UserError(f"The summary has no words. Give one with {named('summary')}.")
    with own_random_numbers():
        models = {name: reader.two_views(summary, equations) for name, reader in readers.items()}

    words, found = [], list(WORD.finditer(summary))
    for place, word in enumerate(found[:MOST_WORDS]):
        choices = [("true", word[0])]
        choices += [("runner-up", x) for x in first.runners_up(summary[: word.start()], word[0])]
        choices += [("document", x) for x in wrong_word(document, summary, word[0], place)]
        listed = [{"kind": kind, "text": text} for kind, text in [*choices, ("mask", "<mask>")]]
        words.append({"start": word.start(), "end": word.end(), "choices": listed})
    total = len(readers) * sum(len(word["choices"]) for word in words)
    with progress_bar("explaining", total, chosen.get("progress", True), delay=2) as bar:
        for name, reader in readers.items():
            models[name] |= {"changes": reader.changes(summary, words, bar.update), **reader.steps}

    limits = [f"Only the first {MOST_WORDS} words can be changed."] * (len(found) > MOST_WORDS)
    limits += [f"The first {MOST_SHOWN:,} characters are shown."] * (len(document) > MOST_SHOWN)
    cut = {name: x.search.max_source_len for name, x in readers.items() if x.is_cut}
    limits += [f"{name} reads only the document's first {cut[name]} tokens." for name in cut]
    return View(document[:MOST_SHOWN], summary, equations.alpha, words, models, limits)
