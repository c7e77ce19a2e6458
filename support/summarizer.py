"""A model with its tokenizer and its search: text in, summaries out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from ..beam import Hypothesis, Search, beam_search
from ..data import Batcher, encode_all, pad, spell
from ..model import Config, Transformer, sinusoids
from . import text_checks
from .devices import KERNELS, Machine, release_memory
from .files import Json, as_json, recover_and_list, staged
from .journal import Pools, append_batch, read_batches
from .leakage import TRAINED_ON
from .messages import UserError, named, notice, progress_bar
from .search_copy import for_search
from .settings import AnyRecipe, Settings, check_keywords, choose, names, omit, pick
from .sizing import choose_machine
from .text_checks import as_texts
from .tokenizer import FILES, Tokenizer
from .weights import is_finite, untied

MODEL_FORMAT = 3  # the version of a saved model's folder
SEARCH = [field.name for field in fields(Search) if field.metadata]  # those that have flags
MACHINE = ["device", "precision", "decode_batch"]
Pool = list[Hypothesis]  # a document's finished summaries, best first


def choose_search(defaults: Search, chosen: Settings, config: Config) -> Search:
    search = choose(defaults, chosen, config)
    if search.min_len <= search.max_len:
        return search
    problem = f"{named('min_len')} {search.min_len} is above {named('max_len')} {search.max_len}"
    if "min_len" in chosen:
        raise UserError(f"{problem}. Lower the one or raise the other.")
    notice(f"The model's {problem}, so it is set to 0.")
    return replace(search, min_len=0)


@dataclass
class Summarizer:
    model: Transformer
    tokenizer: Tokenizer
    search: Search
    unsupported: dict[str, object] = field(default_factory=dict)  # search settings that we lack
    learned: set[str] = field(default_factory=set, repr=False)  # hashes of its rows: leakage.py
    fresh: list[str] = field(default_factory=list)  # tensors added to model.py, and not yet trained
    run: Path | None = None  # the folder of the run that trained it

    @property
    def mask_id(self) -> int:
        """<mask>, or else <unk>, which BART never reads: bart-large-cnn cannot embed <mask>."""
        has_row = self.tokenizer.mask_id < self.model.config.vocab_size
        return self.tokenizer.mask_id if has_row else self.tokenizer.unk_id

    @property
    def keep(self) -> list[int]:
        """The ids that are never masked."""
        return [*self.tokenizer.bos, self.tokenizer.pad_id]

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
        prefix: str | Iterable[str] = "",  # a forced opening: for all, or for each document
        progress: bool = True,
        plain_search: bool = False,
        **chosen: object,  # `device`, `precision`, `decode_batch`, and the fields of Search
    ) -> list[Pool]:
        """Check a caller's arguments, and search."""
        check_keywords(chosen, [*names(Search), *MACHINE, "prefix", "progress", "plain_search"])
        texts = as_texts(documents, "documents")
        search = self.chosen_search(chosen, plain_search)
        machine = choose_machine(self.model.config, search, chosen)

        given = as_texts([prefix] * len(texts) if isinstance(prefix, str) else prefix, "prefix")
        if len(given) != len(texts):
            raise UserError(f"{len(texts)} documents have {len(given)} prefixes. Give one each.")
        openings = {row: self.opening_ids(x, search) for row, x in enumerate(given) if x.strip()}
        if any(self.tokenizer.unk_id in ids for ids in openings.values()):
            raise UserError("A prefix has a letter that this model cannot write. Take it out.")
        return self.search_pools(texts, search, machine, openings, progress)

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

    def opening_ids(self, text: str, search: Search) -> list[int]:
        """Words that a summary is forced to begin with, behind any token that all begin with."""
        text = spell(self.tokenizer, text.strip())
        ids = self.tokenizer.first_ids([text], search.max_len)[0]
        if search.forced_bos is not None:
            ids = [search.forced_bos, *ids]
        if len(ids) > search.max_len - 2:
            problem = f"leaves no room within {named('max_len')} {search.max_len}"
            raise UserError(f"A prefix {problem}. Shorten the one or raise the other.")
        return ids

    def search_texts(
        self, documents: Sequence[str], machine: Machine, journal: Path | None = None
    ) -> list[str]:
        """A summary for each document. It is the commands' `summarize`, with nothing to choose."""
        pools = self.search_pools(documents, self.search, machine, journal=journal)
        return [self.text(pool[0]) for pool in pools]

    def search_pools(
        self,
        texts: Sequence[str],
        search: Search,
        machine: Machine,
        openings: Mapping[int, list[int]] | None = None,
        progress: bool = True,
        journal: Path | None = None,
    ) -> list[Pool]:
        """A pool for each text."""
        text_checks.check_documents(self.tokenizer, texts, search.max_source_len)
        documents = {row: text for row, text in enumerate(texts) if text.strip()}
        if empty := len(texts) - len(documents):
            notice(f"{empty} of {len(texts)} documents are empty, and so are their summaries.")

        pools = read_batches(journal) if journal else {}
        rows = [row for row in documents if row not in pools]
        encoded = encode_all(self.tokenizer, [texts[row] for row in rows], search.max_source_len)
        sources = dict(zip(rows, encoded, strict=True))
        style = {"initial": len(pools), "delay": 2, "unit": "document"}
        with progress_bar("summarizing", len(documents), progress, **style) as bar:
            for batch in self.search_batches(sources, search, machine, openings):
                if journal:
                    append_batch(journal, batch)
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
        openings: Mapping[int, list[int]] | None = None,
    ) -> Iterator[Pools]:
        """Yields a batch at a time. Sources of like length go together, to save padding."""
        model = for_search(self.model, machine)
        pad_id = self.tokenizer.pad_id
        openings = openings or {}
        longest_first = sorted(sources, key=lambda row: -len(sources[row]))
        for start in range(0, len(longest_first), machine.decode_batch):
            rows = longest_first[start : start + machine.decode_batch]
            source = pad([sources[row] for row in rows], pad_id).to(machine.device)
            opening = pad([openings.get(row, []) for row in rows], -1).to(machine.device)
            with sdpa_kernel(KERNELS):
                pools = beam_search(model, source, source != pad_id, search, opening)
            if not all(pools):
                remedy = remedy_for_nan(self.model, machine)
                raise UserError(f"The model's predictions are not finite. {remedy}")
            release_memory(machine.device)
            yield dict(zip(rows, pools, strict=True))

    # ---- Getting ready to be trained. ------------------------------------------------------------

    def prepare_to_learn(self, recipe: AnyRecipe, search: Search) -> None:
        """Take on the recipe's lengths, dropout and seed, and the search that is to follow."""
        self.make_room(search.max_source_len, search.max_len, recipe.max_target_len)
        if recipe.dropout is not None:
            self.model.config.dropout = recipe.dropout
        # Its summaries will begin and end like those that it is trained on.
        bos = self.tokenizer.bos[0] if self.tokenizer.bos else None
        self.search = replace(search, forced_bos=bos, forced_eos=self.tokenizer.eos_id)
        self.unsupported = {}
        self.run = None
        if self.fresh:
            drawn = random_model(self.model.config, recipe.seed).state_dict()
            self.model.load_state_dict(pick(self.fresh, drawn), strict=False)
            self.fresh = []

    def batcher(self, recipe: AnyRecipe, machine: Machine) -> Batcher:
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
                old = stack.positions.data
                stack.positions.data = torch.cat([old, table[len(old) :].to(old)])

    # ---- Saving. convert_weights.py reads the folder again. --------------------------------------

    def save(self, folder: str | Path, **more: object) -> None:
        """Write a folder that `load` and --model take. Only an earlier save is ever replaced.

        Each of `more` becomes a JSON file beside the model.
        """
        folder = Path(folder).expanduser().resolve()
        if recover_and_list(folder) and not is_earlier_save(folder):
            raise UserError(f"{folder} holds other files. Name a new folder.")
        config = {"format_version": MODEL_FORMAT, **asdict(self.model.config)}
        json_files = {"config": config, "search": self.search_json(), **more}
        files = {f"{name}.json": as_json(content) for name, content in json_files.items()}
        self.write(folder, self.weights(), files)

    def weights(self) -> dict[str, Tensor]:
        """Those that it was loaded with, or has learned."""
        return omit(self.fresh, self.model.state_dict())

    def search_json(self) -> Json:
        return asdict(self.search) | {"unsupported": self.unsupported}

    def write(self, folder: Path, weights: dict[str, Tensor], files: dict[str, bytes]) -> None:
        """These weights and files, with the tokenizer and the hashes of what was learned."""
        if not is_finite(self.model):
            remedy = f"Train again with a lower {named('lr')}."
            raise UserError(f"The weights are NaN or infinite. {remedy}")
        files = files | self.tokenizer.files()
        if self.learned:
            files[TRAINED_ON] = "".join(f"{x}\n" for x in sorted(self.learned)).encode()
        with staged(folder, replacing=[*FILES, TRAINED_ON]) as stage:
            for name, data in files.items():
                (stage / name).write_bytes(data)
            save_file(untied(weights), stage / "model.safetensors", metadata={"format": "pt"})


def random_model(config: Config, seed: int) -> Transformer:
    with torch.random.fork_rng(devices=[]):  # the caller's random numbers stay as they are
        torch.default_generator.manual_seed(seed)
        return Transformer(config)


def remedy_for_nan(model: Transformer, machine: Machine) -> str:
    if not is_finite(model) or machine.search_precision == "fp32":
        return f"If its training diverged, train again with a lower {named('lr')}."
    wider = machine.precision if machine.precision != machine.search_precision else "fp32"
    overflow = f"The search has overflowed in {machine.search_precision}"
    return f"{overflow}. Set {named('precision')} to {wider}."


def is_earlier_save(folder: Path) -> bool:
    if not {"search.json", "config.json"} <= recover_and_list(folder):
        return False
    config = (folder / "config.json").read_bytes()
    return b"format_version" in config and b"ff_width" in config
