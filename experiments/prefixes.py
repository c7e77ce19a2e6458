"""What a model predicts after a damaged prefix, or after its own. Neither needs a search.

Every token of every summary counts, so these resolve differences that ROUGE cannot. The paper's
Figures 3 and 4 leave their definitions open, and ours are in docs/experiments.md. An accuracy is a
share of all tokens, without the forced ending of a summary that was cut.

Shapes: B documents, T summary tokens, V words in the vocabulary.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rteafor import Summarizer
from rteafor.beam import KVCache
from rteafor.data import Batch, Batcher, Pair, spell
from rteafor.support.devices import Machine
from rteafor.support.search_copy import for_search
from rteafor.support.text_checks import are_cut

# Where a wrong word comes from, and the share of the prefix that is wrong. None is ever <mask>.
CONDITIONS = [("random", 0.0), ("random", 0.1), ("random", 0.3), ("guessed", 0.1), ("guessed", 0.3)]
LABELS = [f"{share:.0%} {kind}" if share else "true prefix" for kind, share in CONDITIONS]
SIMILARITIES = ["distributions", "outputs"]  # cosines between what follows the two prefixes


def draw_wrong(words: Tensor, weights: Tensor, true: Tensor, uniform: Tensor) -> Tensor:
    """For each position (B, T), one of the words by its weight, but never the true one."""
    weights = torch.where(words == true[..., None], 0, weights)  # (B, T, words)
    running_total = weights.cumsum(-1)
    point = (1 - uniform[..., None]) * running_total[..., -1:]  # above 0, and at most the total
    drawn = torch.searchsorted(running_total, point)
    return words[drawn.squeeze(-1)]


def weighted_percent(examples: list[np.ndarray]) -> np.ndarray:
    """From (T, any) for each example to (examples, any), whose mean is the % over all tokens."""
    mean_length = np.mean([len(example) for example in examples])
    return 100 * np.stack([example.sum(0, dtype=float) for example in examples]) / mean_length


def cosine(pairs: Tensor) -> Tensor:
    """Between the two rows of each document: (B, 2, any) -> (B,)."""
    return F.cosine_similarity(pairs[:, 0], pairs[:, 1])


class Probe:
    """A model and the pairs that it is measured on."""

    def __init__(
        self, summarizer: Summarizer, pairs: Sequence[Pair], max_len: int, machine: Machine
    ) -> None:
        self.model = for_search(summarizer.model, machine)
        self.device = machine.device
        self.tokenizer = summarizer.tokenizer
        self.bos_len = len(self.tokenizer.bos)  # BART's <s> is given, and is never predicted
        self.batch_size = min(8, machine.decode_batch)
        lengths = summarizer.search.max_source_len, max_len
        self.batcher = Batcher(self.tokenizer, self.model.config.start_id, *lengths, max_tokens=0)
        self.examples = [self.batcher.example(*pair) for pair in pairs]
        # A summary that was cut at max_len ends in an EOS that no model could have foreseen.
        self.ends = []
        for example, (_, summary) in zip(self.examples, pairs, strict=True):
            text = spell(self.tokenizer, summary)
            end = len(example.target)
            [is_cut] = are_cut(self.tokenizer, [text], max_len)
            self.ends.append(end - 1 if is_cut else end)

    @torch.inference_mode()
    def by_example(self, measure: Callable[[Batch, list[int]], Tensor]) -> list[np.ndarray]:
        """From a batch's measures (B, T, any) to each example's, without padding or BART's <s>."""
        examples = self.examples
        longest_first = sorted(range(len(examples)), key=lambda row: -len(examples[row].target))
        found = {}
        for start in range(0, len(examples), self.batch_size):
            rows = longest_first[start : start + self.batch_size]
            batch = self.batcher.collate([examples[row] for row in rows]).to(self.device)
            for row, steps in zip(rows, measure(batch, rows).cpu().numpy(), strict=True):
                found[row] = steps[self.bos_len : self.ends[row]]
        return [found[row] for row in range(len(examples))]

    def damage(self) -> np.ndarray:
        """(examples, CONDITIONS), weighted so that their mean is the % of tokens that are right.

        A random word is drawn from these summaries, as often as it occurs in them. A guessed one is
        drawn from the model's prediction there. Every model meets the same places and words.
        """
        model, tokenizer = self.model, self.tokenizer
        control = [*tokenizer.bos, tokenizer.pad_id, tokenizer.eos_id, tokenizer.unk_id]
        vocabulary = torch.arange(model.config.vocab_size, device=self.device)
        is_word = ~torch.isin(vocabulary, vocabulary.new_tensor([*control, tokenizer.mask_id]))
        written = vocabulary.new_tensor([token for x in self.examples for token in x.target])
        used, counts = written.unique(return_counts=True)

        def is_right(batch: Batch, rows: list[int]) -> Tensor:
            true = batch.prefix
            for_place, for_word = self.draws(rows, true.size(1))
            sources = model.encode(batch.source, batch.source_mask)
            logits = model.decode(sources, true[:, None])[:, 0]  # (B, T, V)
            predicted = logits.float().softmax(-1).roll(1, dims=1)  # for the place of each input
            wrong = {
                "random": draw_wrong(used, counts.float() * is_word[used], true, for_word),
                "guessed": draw_wrong(vocabulary, predicted * is_word, true, for_word),
            }
            guesses = [logits.argmax(-1)]
            for kind, share in CONDITIONS[1:]:
                damaged = torch.where(for_place < share, wrong[kind], true)
                guesses.append(model.decode(sources, damaged[:, None])[:, 0].argmax(-1))
            return torch.stack(guesses, dim=-1) == batch.labels[..., None]

        return weighted_percent(self.by_example(is_right))

    def draws(self, rows: list[int], T: int) -> tuple[Tensor, Tensor]:
        """Two uniform numbers (B, T) for each token: whether it is wrong, and for which word.

        They are seeded by the row's number, so they are the same in any batch and for any model.
        """
        draws = [np.random.default_rng(row).random((T, 2), np.float32) for row in rows]
        for_place, for_word = torch.from_numpy(np.stack(draws)).to(self.device).unbind(-1)
        for_place[:, : 1 + self.bos_len] = 1  # the start token and <s> are never wrong
        return for_place, for_word

    def exposure(self) -> list[np.ndarray]:
        """For each example (T, 4): at each token, two accuracies and the two SIMILARITIES.

        The accuracies say whether the token is right after the true prefix and after the model's.
        """
        return self.by_example(lambda batch, _: self.follow(batch))

    def follow(self, batch: Batch) -> Tensor:
        """Each document has two rows. Row 0 is fed the reference, and row 1 its likeliest token."""
        model = self.model
        T = batch.labels.size(1)
        cache = KVCache(model, batch.source, batch.source_mask, K=2, max_len=T)
        own = batch.prefix[:, 0]
        decoder_outputs: list[Tensor] = []  # a hook collects them, as they enter the head
        steps = []
        with model.head.register_forward_pre_hook(lambda _, x: decoder_outputs.append(x[0])):
            for step in range(T):
                tokens = torch.stack([batch.prefix[:, step], own], dim=1)  # (B, 2)
                logits = cache.next_logits(tokens).float()  # (B, 2, V)
                is_right = logits.argmax(-1) == batch.labels[:, step, None]  # (B, 2)
                distributions = cosine(logits.softmax(-1))
                outputs = cosine(decoder_outputs.pop().squeeze(2).float())
                steps.append(torch.stack([*is_right.unbind(1), distributions, outputs], dim=-1))

                if step < self.bos_len:
                    own = batch.prefix[:, step + 1]
                else:
                    logits[..., model.config.eos_id] = -torch.inf  # it must go on to the end
                    own = logits[:, 1].argmax(-1)
        return torch.stack(steps, dim=1)
