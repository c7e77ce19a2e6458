"""From XSum and CNN/DailyMail to pairs of texts, and from pairs to the batches that train a model.

A tokenizer spells a text as a list of ids. The decoder learns each id of a summary from the ids
before it, so its input is the summary moved one place right, behind a start token:

                the summary "a b"     the decoder's input, its prefix     the labels
    BART        <s> a b </s>          </s> <s> a b                        -100 a b </s>
    PEGASUS     a b </s>              <pad> a b                           a b </s>

BOS (<s>) begins a text and EOS (</s>) ends it. BART's start token is </s>, and PEGASUS's is <pad>.

An update, which is one step of the optimizer, learns from a fixed number of pairs. They may not
fit in memory at once, so they are cut into micro-batches whose gradients add up. Padding is wasted
work, so each is made of documents of similar length.

Shapes: B documents, S source tokens, T target tokens.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .support.messages import UserError, cause

if TYPE_CHECKING:
    from datasets import DatasetDict

# ---- The data sets, which `datasets` downloads from the Hugging Face Hub. ------------------------

Pair = tuple[str, str]  # a document and its summary
SPLITS = ("train", "validation", "test")
DATASETS = {
    # The name on the Hub, and the columns of the documents and of the summaries.
    "xsum": ("EdinburghNLP/xsum", "document", "summary"),
    "cnndm": ("abisee/cnn_dailymail:3.0.0", "article", "highlights"),
}


class Row(NamedTuple):
    id: str
    document: str
    summaries: tuple[str, ...]  # XSum and CNN/DM have one. A user's file may have none or several
    number: int = 0  # in a user's file, for messages

    @property
    def references(self) -> list[str]:
        return [summary for summary in self.summaries if summary.strip()]

    @property
    def summary(self) -> str:
        """The one to train on."""
        return next(iter(self.references), "")

    @property
    def pair(self) -> Pair:
        return self.document, self.summary


Splits = dict[str, list[Row]]  # by the split's name


def load_splits(dataset: str, wanted: Sequence[str] = SPLITS) -> Splits:
    """The rows of "xsum" or "cnndm"."""
    hub_name, source, target = DATASETS[dataset]
    tables = download(hub_name)
    splits = {}
    for split in wanted:
        columns = tables[split][:]
        rows = zip(columns["id"], columns[source], columns[target], strict=True)
        splits[split] = [Row(id, document, (summary,)) for id, document, summary in rows]
    return splits


def download(hub_name: str) -> "DatasetDict":
    """A data set's tables. A configuration may follow its name, after a colon."""
    import datasets  # here, because importing it takes a second

    repository, _, config = hub_name.partition(":")
    try:
        return datasets.load_dataset(repository, config or None)
    except Exception as error:  # it passes on the errors of every library beneath it
        raise UserError(
            f"The Hugging Face Hub did not deliver the data set {hub_name} ({cause(error)}). Check "
            "the name and the connection. --dataset takes an owner/name[:config], or your files."
        ) from error


# ---- From pairs to batches. ----------------------------------------------------------------------


class Tokenizer(Protocol):
    """What this file needs of one. BART's and PEGASUS's are in support/tokenizer.py."""

    bos: list[int]  # [<s>] for BART, and [] for PEGASUS
    pad_id: int
    eos_id: int
    newline: str  # how a summary's line break is spelled

    def first_ids(self, texts: Sequence[str], count: int) -> list[list[int]]: ...


def encode_all(tokenizer: Tokenizer, texts: Sequence[str], max_len: int) -> list[list[int]]:
    """At most max_len ids each, with their control tokens: a text that is cut still ends in EOS."""
    room = max_len - len(tokenizer.bos) - 1
    return [[*tokenizer.bos, *ids, tokenizer.eos_id] for ids in tokenizer.first_ids(texts, room)]


def encode(tokenizer: Tokenizer, text: str, max_len: int) -> list[int]:
    return encode_all(tokenizer, [text], max_len)[0]


def spell(tokenizer: Tokenizer, summary: str) -> str:
    """A summary as the model is to write it, with no spaces around the end of a line.

    CNN/DM's lines end in " .\\n", which PEGASUS spells as three tokens. Trigram blocking would then
    let a summary have only one line break.

        "Rain fell .\\nRoads shut ."   ->   "Rain fell.<n>Roads shut."
    """
    lines = re.split("\n|<n>", summary)  # PEGASUS's own data has its line breaks typed as <n>
    if len(lines) == 1:
        return summary
    tidy = [re.sub(r" ([.!?])$", r"\1", line.strip()) for line in lines if line.strip()]
    return tokenizer.newline.join(tidy)


def pad(rows: Sequence[list[int]], value: int) -> Tensor:
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=value)


class Example(NamedTuple):
    """A pair, as ids."""

    source: list[int]
    target: list[int]


class Batch(NamedTuple):
    """A micro-batch: as much of an update as goes through the model at once."""

    source: Tensor  # (B, S)
    source_mask: Tensor  # (B, S), false at padding
    prefix: Tensor  # (B, T), the summary moved one place right, behind the start token
    labels: Tensor  # (B, T), the summary, with -100 wherever nothing is to be predicted
    weight: float  # its share of the update's labels, so that every token counts the same

    def to(self, device: str | torch.device) -> "Batch":
        def send(x: Tensor) -> Tensor:
            if torch.device(device).type == "cuda":
                # From pinned memory, the copy runs while Python goes on.
                return x.pin_memory().to(device, non_blocking=True)
            return x.to(device)

        tensors = self.source, self.source_mask, self.prefix, self.labels
        source, source_mask, prefix, labels = map(send, tensors)
        return Batch(source, source_mask, prefix, labels, self.weight)


class Update(NamedTuple):
    """The input of one optimizer step."""

    step: int  # from 1
    seed: int  # for its masks and its dropout
    batches: list[Batch]


def shuffle(lengths: np.ndarray, size: int, seed: int, epoch: int) -> list[np.ndarray]:
    """One epoch's updates, as row numbers: every row once, among rows of similar length.

    Sorting the whole corpus would make the same updates in every epoch, so the rows are shuffled
    into piles of 50 updates, and only each pile is sorted.
    """
    rng = np.random.default_rng([seed, epoch])
    updates = []
    for pile in chunks(rng.permutation(len(lengths)), 50 * size):
        by_length = pile[np.argsort(lengths[pile], kind="stable")]
        updates += chunks(by_length, size)
    return [updates[i] for i in rng.permutation(len(updates))]


def chunks(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def cost(source_len: int, target_len: int) -> int:
    """A row's memory, in tokens. With two views and their logits, a target token counts as four."""
    return source_len + 4 * target_len


@dataclass
class Batcher:
    """Turns pairs into updates, and updates into micro-batches."""

    tokenizer: Tokenizer
    start_id: int
    max_source_len: int
    max_target_len: int
    max_tokens: int  # the size of a micro-batch. It sets the memory, and does not change the loss
    rank: int = 0  # where several processes share each update, which of them this is
    world_size: int = 1  # and how many there are

    def examples(self, pairs: Sequence[Pair]) -> list[Example]:
        documents = [document for document, _ in pairs]
        summaries = [spell(self.tokenizer, summary) for _, summary in pairs]
        sources = encode_all(self.tokenizer, documents, self.max_source_len)
        targets = encode_all(self.tokenizer, summaries, self.max_target_len)
        return list(map(Example, sources, targets))

    def example(self, document: str, summary: str) -> Example:
        return self.examples([(document, summary)])[0]

    def collate(self, examples: list[Example], weight_per_token: float = 1) -> Batch:
        """Pad the examples to one length, and make each summary a prefix and its labels."""
        pad_id = self.tokenizer.pad_id
        targets = [example.target for example in examples]
        source = pad([example.source for example in examples], pad_id)
        prefix = pad([[self.start_id, *target[:-1]] for target in targets], pad_id)
        labels = pad(targets, -100)
        # We do not train on BART's <s>, which the search puts in by force. bart-large predicts the
        # same after the prefixes "</s>" and "</s> <s>", so it would learn to write <s> <s> <s>.
        labels[:, : len(self.tokenizer.bos)] = -100
        weight = weight_per_token * self.count_labels(examples)
        return Batch(source, source != pad_id, prefix, labels, weight)

    def count_labels(self, examples: list[Example]) -> int:
        return sum(len(example.target) - len(self.tokenizer.bos) for example in examples)

    def fits(self, examples: list[Example]) -> bool:
        S = max(len(example.source) for example in examples)
        T = max(len(example.target) for example in examples)
        return len(examples) * cost(S, T) <= self.max_tokens

    def micro_batches(self, examples: list[Example]) -> list[Batch]:
        """This process's part of the examples, cut to the token budget."""
        examples = sorted(examples, key=lambda example: -len(example.source))
        own_share = examples[self.rank :: self.world_size]  # all of them, with one process
        groups: list[list[Example]] = []
        for example in own_share:
            if groups and self.fits([*groups[-1], example]):
                groups[-1].append(example)
            else:
                groups.append([example])
        if not groups:  # there are more processes than examples, so this one runs a dummy batch
            return [self.collate(examples[-1:], weight_per_token=0)]
        weight_per_token = 1 / self.count_labels(examples)
        return [self.collate(group, weight_per_token) for group in groups]

    def updates(
        self, pairs: Sequence[Pair], size: int, seed: int, steps: range
    ) -> Iterator[Update]:
        """Updates of `size` pairs. Each depends on seed and step alone, so a run can resume.

        A document's length is counted in characters: it is tokenized only when its turn comes.
        """
        lengths = np.array([len(document) for document, _ in pairs])
        updates_per_epoch = ceil(len(pairs) / size)
        epoch_plan: list[np.ndarray] = []
        for step in steps:
            epoch, index = divmod(step - 1, updates_per_epoch)
            if index == 0 or not epoch_plan:  # a resumed run may begin within an epoch
                epoch_plan = shuffle(lengths, size, seed, epoch)
            examples = self.examples([pairs[row] for row in epoch_plan[index]])
            yield Update(step, update_seed(seed, step, self.rank), self.micro_batches(examples))


def update_seed(seed: int, step: int, rank: int) -> int:
    # numpy ignores trailing zeros, so without the 1, rank 0 would repeat shuffle's [seed, epoch].
    rng = np.random.default_rng([seed, step, rank, 1])
    return int(rng.integers(2**32))
