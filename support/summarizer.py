"""A model with its tokenizer and its search: text in, summaries out."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import ceil
from pathlib import Path
from typing import Any

from torch.nn.attention import sdpa_kernel

from ..beam import Hypothesis, Search, beam_search
from ..data import Pair, encode, pad
from ..model import Transformer, sinusoids
from . import saving
from .devices import KERNELS, Machine, choose_machine, for_search
from .inputs import as_texts
from .leakage import mark
from .memory import release_memory
from .messages import UserError, named, notice, progress_bar
from .settings import check_keywords, choose_search, names, pick
from .tokenizer import MOST_READ, Tokenizer

MACHINE = ["device", "precision", "decode_batch"]
MOST_COUNTED = 10_000  # texts. Tokenizing all of a large corpus would take minutes


@dataclass
class Summarizer:
    model: Transformer
    tokenizer: Tokenizer
    search: Search
    unsupported: dict[str, Any] = field(default_factory=dict)  # its search settings that we lack
    learned: set[str] = field(default_factory=set, repr=False)  # a mark of each training document

    @property
    def mask_id(self) -> int:
        """<mask>, or else <unk>, which BART never reads: bart-large-cnn cannot embed <mask>."""
        has_row = self.tokenizer.mask_id < self.model.config.vocab_size
        return self.tokenizer.mask_id if has_row else self.tokenizer.unk_id

    @property
    def keep(self) -> list[int]:
        """The ids that are never masked."""
        return [*self.tokenizer.bos, self.tokenizer.pad_id]

    def save(self, folder: str | Path) -> None:
        """Write a folder that `load` and --model take. Only an earlier save is ever replaced."""
        saving.save(self, folder)

    def summarize(self, documents: Iterable[str], **options: Any) -> list[str]:
        """A summary for each document, in their order. The options are those of `pools`."""
        return [self.text(pool[0]) for pool in self.pools(documents, **options)]

    def candidates(self, documents: Iterable[str], **options: Any) -> list[list[tuple[str, float]]]:
        """For each document, its finished beams as (text, score), best first."""
        pools = self.pools(documents, **options)
        return [[(self.text(one), one.score) for one in pool] for pool in pools]

    def text(self, hypothesis: Hypothesis) -> str:
        return self.tokenizer.decode(hypothesis.ids).strip()

    def pools(
        self,
        documents: Iterable[str],
        *,
        prefix: str | Iterable[str] = "",  # the words to go on from: for all, or for each document
        progress: bool = True,
        plain_search: bool = False,
        **settings: Any,  # `device`, `precision`, `decode_batch`, and the fields of Search
    ) -> list[list[Hypothesis]]:
        check_keywords(settings, [*names(Search), *MACHINE, "prefix", "progress", "plain_search"])
        texts, config = as_texts(documents, "documents"), self.model.config
        search = self.chosen_search(settings, plain_search)
        machine = choose_machine(config, **pick(MACHINE, settings))
        starts = as_texts([prefix] * len(texts) if isinstance(prefix, str) else prefix, "prefix")
        if len(starts) != len(texts):
            raise UserError(f"{len(texts)} documents have {len(starts)} prefixes. Give one each.")
        prefixes = [self.prefix_ids(start, search) if start.strip() else [] for start in starts]
        if any(self.tokenizer.unk_id in ids for ids in prefixes):
            raise UserError("A prefix has a letter that this model cannot write. Take it out.")
        self.count_cut(texts, "documents", "max_source_len", search.max_source_len)

        rows = [row for row, text in enumerate(texts) if text.strip()]
        if empty := len(texts) - len(rows):
            notice(f"{empty} of {len(texts)} documents are empty, and so are their summaries.")
        pools = [[Hypothesis([], 0.0)] for _ in texts]
        with progress_bar("summarizing", len(rows), progress, delay=2, unit="document") as bar:
            given = [texts[row] for row in rows], search, machine, [prefixes[row] for row in rows]
            for place, pool in self.searched(*given):
                pools[rows[place]] = pool
                bar.update()
        self.count_faults({texts[row] for row in rows}, [pools[row][0] for row in rows], search)
        return pools

    def prefix_ids(self, text: str, search: Search) -> list[int]:
        """Behind the token that the model's summaries always begin with, if there is one."""
        text = text.strip().replace("\n", self.tokenizer.newline)
        ids = [] if search.forced_bos is None else [search.forced_bos]
        if len(ids := ids + self.tokenizer.first_ids(text, search.max_len)) > search.max_len - 2:
            problem = f"leaves no room within {named('max_len')} {search.max_len}"
            raise UserError(f"A prefix {problem}. Shorten the one or raise the other.")
        return ids

    def chosen_search(self, chosen: dict[str, Any], plain_search: bool) -> Search:
        if self.unsupported and not plain_search:
            raise UserError(
                f"This model searches with {', '.join(self.unsupported)}, which we lack, so our "
                f"summaries would not be Transformers'. To search without, set "
                f"{named('plain_search')}."
            )
        search = choose_search(self.search, chosen, self.model.config)
        self.make_room(search.max_source_len, search.max_len)
        return search

    def prepare_to_learn(
        self, pairs: Sequence[Pair], search: Search, max_target_len: int, dropout: float | None
    ) -> None:
        """Take on what training leaves behind, and say how many of the pairs it will cut."""
        tokenizer, config = self.tokenizer, self.model.config
        documents, summaries = zip(*pairs, strict=True)
        self.count_cut(documents, "documents", "max_source_len", search.max_source_len)
        summaries = tuple(summary.replace("\n", tokenizer.newline) for summary in summaries)
        self.count_cut(summaries, "summaries", "max_target_len", max_target_len)
        self.make_room(search.max_source_len, search.max_len, max_target_len)
        self.learned = self.learned | set(map(mark, documents))
        config.dropout = config.dropout if dropout is None else dropout
        # Its summaries will begin and end as those do that it is trained on.
        bos = tokenizer.bos[0] if tokenizer.bos else None
        self.search = replace(search, forced_bos=bos, forced_eos=tokenizer.eos_id)
        self.unsupported = {}

    def make_room(self, *lengths: int) -> None:
        """Only a model from nothing is ever asked for more positions. Its sinusoids go on."""
        if max(lengths) > (config := self.model.config).max_positions:
            config.max_positions = max(lengths)
            for stack in self.model.encoder, self.model.decoder:
                stack.positions.data = sinusoids(max(lengths), config.width).to(stack.positions)

    def searched(
        self, texts: Sequence[str], search: Search, machine: Machine, prefixes: Sequence[Any] = ()
    ) -> Iterator[tuple[int, list[Hypothesis]]]:
        """Each text's place and its pool. Texts of like length are searched together."""
        model, pad_id = for_search(self.model, machine), self.tokenizer.pad_id
        sources = [encode(self.tokenizer, text, search.max_source_len) for text in texts]
        order = sorted(range(len(texts)), key=lambda place: -len(sources[place]))
        for start in range(0, len(order), machine.decode_batch):
            places = order[start : start + machine.decode_batch]
            source = pad([sources[place] for place in places], pad_id).to(machine.device)
            prefix = pad([prefixes[place] if prefixes else [] for place in places], -1).to(source)
            with sdpa_kernel(KERNELS):
                pools = beam_search(model, source, source != pad_id, search, prefix)
            if not all(pools):
                raise UserError(
                    "The model's predictions are not finite. If its training diverged, train again "
                    f"with a lower {named('lr')}. Otherwise set {named('precision')} to fp32."
                )
            release_memory(machine.device)
            yield from zip(places, pools, strict=True)

    def count_cut(self, texts: Sequence[str], what: str, setting: str, limit: int) -> None:
        def is_cut(text: str) -> bool:
            return len(text) > MOST_READ or len(encode(self.tokenizer, text, limit + 1)) > limit

        sample = texts[:: ceil(len(texts) / MOST_COUNTED) or 1]
        if cut := sum(map(is_cut, sample)):
            of = f"{len(sample)} {'evenly spaced ' * (len(sample) < len(texts))}{what}"
            notice(f"{cut} of {of} are cut at {limit} tokens ({named(setting)}).")

    def count_faults(self, documents: set[str], best: list[Hypothesis], search: Search) -> None:
        texts, bos = list(map(self.text, best)), self.tokenizer.bos
        of, retrain = f"of {len(best)} summaries", f"Train for longer, or change {named('lr')}"
        if count := sum(1 + len(one.ids) == search.max_len for one in best):
            notice(f"{count} {of} were cut off at {named('max_len')} {search.max_len}. Raise it.")
        if count := texts.count(""):
            notice(f"{count} {of} came out empty. {retrain}, or set {named('min_len')}.")
        if count := sum(one.ids[:2] == 2 * bos for one in best if bos):
            reason = "A bart-large does so if <s> was among its labels"
            notice(f"{count} {of} begin with a second <s>. {reason}. Train it again.")
        count = max(Counter(filter(None, texts)).values(), default=0)
        if len(documents) >= 5 and 2 * count > len(texts):
            notice(f"{count} {of} are the same text. {retrain}.")
