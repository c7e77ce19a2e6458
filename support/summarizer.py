"""A model with its tokenizer and its search: text in, summaries out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from torch.nn.attention import sdpa_kernel

from ..beam import Hypothesis, Search, beam_search
from ..data import Batcher, encode, pad
from ..model import Transformer, sinusoids
from . import saving, text_checks
from .devices import KERNELS, Machine, for_search
from .inputs import as_texts
from .memory import release_memory
from .messages import UserError, named, notice, progress_bar
from .settings import Settings, check_keywords, choose_search, names
from .sizing import choose_machine
from .tokenizer import Tokenizer

if TYPE_CHECKING:
    from ..rteafor import Recipe

MACHINE = ["device", "precision", "decode_batch"]
Pool = list[Hypothesis]  # a document's finished summaries, best first
Pools = dict[int, Pool]  # by the document's row number


class Journal(Protocol):
    """Where a long search keeps its batches, so that it can go on after it was stopped."""

    def read(self) -> Pools: ...

    def append(self, batch: Pools) -> None: ...


@dataclass
class Summarizer:
    model: Transformer
    tokenizer: Tokenizer
    search: Search
    unsupported: dict[str, object] = field(default_factory=dict)  # search settings that we lack
    learned: set[str] = field(default_factory=set, repr=False)  # hashes of its rows: leakage.py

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

    # ---- Searching. ------------------------------------------------------------------------------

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
        **chosen: object,  # `device`, `precision`, `decode_batch`, and the fields of Search
    ) -> list[Pool]:
        """Check a caller's arguments, and search."""
        check_keywords(chosen, [*names(Search), *MACHINE, "prefix", "progress", "plain_search"])
        texts = as_texts(documents, "documents")
        search = self.chosen_search(chosen, plain_search)
        machine = choose_machine(self.model.config, search, chosen)

        starts = as_texts([prefix] * len(texts) if isinstance(prefix, str) else prefix, "prefix")
        if len(starts) != len(texts):
            raise UserError(f"{len(texts)} documents have {len(starts)} prefixes. Give one each.")
        prefixes = {row: self.prefix_ids(x, search) for row, x in enumerate(starts) if x.strip()}
        if any(self.tokenizer.unk_id in ids for ids in prefixes.values()):
            raise UserError("A prefix has a letter that this model cannot write. Take it out.")
        return self.search_texts(texts, search, machine, prefixes, progress)

    def chosen_search(self, chosen: Settings, plain_search: bool) -> Search:
        if self.unsupported and not plain_search:
            raise UserError(
                f"This model searches with {', '.join(self.unsupported)}, which we lack, so our "
                f"summaries would not be Transformers'. To search without, set "
                f"{named('plain_search')}."
            )
        search = choose_search(self.search, chosen, self.model.config)
        self.make_room(search.max_source_len, search.max_len)
        return search

    def prefix_ids(self, text: str, search: Search) -> list[int]:
        """Behind the token that the model's summaries always begin with, if there is one."""
        text = text.strip().replace("\n", self.tokenizer.newline)
        ids = self.tokenizer.first_ids(text, search.max_len)
        if search.forced_bos is not None:
            ids = [search.forced_bos, *ids]
        if len(ids) > search.max_len - 2:
            problem = f"leaves no room within {named('max_len')} {search.max_len}"
            raise UserError(f"A prefix {problem}. Shorten the one or raise the other.")
        return ids

    def search_texts(
        self,
        texts: Sequence[str],
        search: Search,
        machine: Machine,
        prefixes: Mapping[int, list[int]] | None = None,
        progress: bool = True,
        journal: Journal | None = None,
    ) -> list[Pool]:
        """A pool for each text. The texts that the journal has are not searched again."""
        text_checks.check_documents(self.tokenizer, texts, search.max_source_len)
        documents = {row: text for row, text in enumerate(texts) if text.strip()}
        if empty := len(texts) - len(documents):
            notice(f"{empty} of {len(texts)} documents are empty, and so are their summaries.")

        pools = journal.read() if journal else {}
        sources = {
            row: encode(self.tokenizer, document, search.max_source_len)
            for row, document in documents.items()
            if row not in pools
        }
        style = {"initial": len(pools), "delay": 2, "unit": "document"}
        with progress_bar("summarizing", len(documents), progress, **style) as bar:
            for batch in self.search_batches(sources, search, machine, prefixes):
                if journal:
                    journal.append(batch)
                pools |= batch
                bar.update(len(batch))

        best = [pools[row][0] for row in documents]
        text_checks.check_summaries(self.tokenizer, list(documents.values()), best, search.max_len)
        return [pools.get(row, [Hypothesis([], 0.0)]) for row in range(len(texts))]

    def search_batches(
        self,
        sources: Mapping[int, list[int]],
        search: Search,
        machine: Machine,
        prefixes: Mapping[int, list[int]] | None = None,
    ) -> Iterator[Pools]:
        """Yields a batch at a time. Sources of like length go together, to save padding."""
        model = for_search(self.model, machine)
        pad_id = self.tokenizer.pad_id
        prefixes = prefixes or {}
        longest_first = sorted(sources, key=lambda row: -len(sources[row]))
        for start in range(0, len(longest_first), machine.decode_batch):
            rows = longest_first[start : start + machine.decode_batch]
            source = pad([sources[row] for row in rows], pad_id).to(machine.device)
            prefix = pad([prefixes.get(row, []) for row in rows], -1).to(machine.device)
            with sdpa_kernel(KERNELS):
                pools = beam_search(model, source, source != pad_id, search, prefix)
            if not all(pools):
                raise UserError(
                    "The model's predictions are not finite. If its training diverged, train again "
                    f"with a lower {named('lr')}. Otherwise set {named('precision')} to fp32."
                )
            release_memory(machine.device)
            yield dict(zip(rows, pools, strict=True))

    # ---- Getting ready to be trained. ------------------------------------------------------------

    def prepare_to_learn(self, recipe: "Recipe", search: Search) -> None:
        """Take on the recipe's lengths and dropout, and the search that is to follow training."""
        self.make_room(search.max_source_len, search.max_len, recipe.max_target_len)
        if recipe.dropout is not None:
            self.model.config.dropout = recipe.dropout
        # Its summaries will begin and end like those that it is trained on.
        bos = self.tokenizer.bos[0] if self.tokenizer.bos else None
        self.search = replace(search, forced_bos=bos, forced_eos=self.tokenizer.eos_id)
        self.unsupported = {}

    def batcher(self, recipe: "Recipe", machine: Machine) -> Batcher:
        return Batcher(
            tokenizer=self.tokenizer,
            start_id=self.model.config.start_id,
            max_source_len=recipe.max_source_len,
            max_target_len=recipe.max_target_len,
            max_tokens=machine.max_tokens,
            rank=machine.rank,
            world_size=machine.world_size,
        )

    def make_room(self, *lengths: int) -> None:
        """Add positions. Only a model from scratch is ever asked to, and its sinusoids go on."""
        config = self.model.config
        if max(lengths) > config.max_positions:
            config.max_positions = max(lengths)
            table = sinusoids(config.max_positions, config.width)
            for stack in self.model.encoder, self.model.decoder:
                stack.positions.data = table.to(stack.positions, copy=True)

    @contextmanager
    def restored_on_error(self) -> Iterator[None]:
        """If the work within fails, undo `prepare_to_learn` and any move to another device."""
        model = self.model
        search, unsupported = self.search, self.unsupported
        dropout, max_positions = model.config.dropout, model.config.max_positions
        device, was_training = model.head.weight.device, model.training
        tables = {stack: stack.positions.data for stack in (model.encoder, model.decoder)}
        try:
            yield
        except BaseException:
            self.search, self.unsupported = search, unsupported
            model.config.dropout, model.config.max_positions = dropout, max_positions
            model.to(device).train(was_training)
            for stack, table in tables.items():
                stack.positions.data = table
            raise
