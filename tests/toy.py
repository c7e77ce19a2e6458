"""A fake model, whose beam search can be worked out by hand."""

from types import SimpleNamespace

import torch

from beam import Search, beam_search

START, EOS = 0, 1


class Bigrams:
    """A model whose next word depends only on the last one, so that its cache has nothing to do."""

    config = SimpleNamespace(vocab_size=10, start_id=START, eos_id=EOS)

    def __init__(self, chances):
        self.table = torch.zeros(10, 10)
        self.table[:, 9] = 1  # a dead end takes the probability that is left over
        for (last, word), chance in chances.items():
            self.table[last, word] = chance
            self.table[last, 9] -= chance

    def start(self, *_):
        return SimpleNamespace(follow=lambda parents: None)

    def step(self, tokens, cache):
        return self.table[tokens].clamp(min=1e-30).log()

    def search(self, **settings):
        source = torch.zeros(1, 1)
        return beam_search(self, source, source == 0, Search(**{"no_repeat_ngram": 0} | settings))[
            0
        ]
