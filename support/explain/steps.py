"""The page's third part: the real search, step by step."""

from math import inf

import torch

from ...beam import Step, beam_search, block_repeats
from ..messages import UserError
from .contents import Candidate, Extension, SearchStep
from .reader import Reader


class RecordedSearch:
    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.steps: list[SearchStep] = []
        self.beams = [[reader.model.config.start_id]]  # those of the step before
        self.scores = [0.0]
        inputs = reader.model, reader.source, reader.source_mask, reader.search
        [pool] = beam_search(*inputs, watch=self.record)
        if not pool:
            raise UserError("The model's predictions are not finite. Use an earlier save.")
        self.written = reader.summarizer.text(pool[0])

    def record(self, step: Step) -> None:
        rows = step.candidates[0].tolist()
        totals = step.scores[0].tolist()
        is_last = len(rows[0]) == self.reader.search.max_len
        kept = [] if is_last else [i for i in step.kept[0].tolist() if totals[i] > -inf]
        pool = pool_of(step)

        candidates = []
        for i, row in enumerate(rows):
            if totals[i] > -inf:
                *beam, word = row
                extension = self.extension(self.beams.index(beam), word, totals[i])
                pooled = pool.get(tuple(row))
                candidates.append(Candidate(**extension, pooled=pooled, kept=i in kept))
        self.steps.append(SearchStep(candidates=candidates, banned=self.banned(step)))
        self.beams = [rows[i] for i in kept]
        self.scores = [totals[i] for i in kept]

    def extension(self, beam: int, word: int, score: float) -> Extension:
        return Extension(beam=beam, word=self.reader.spelled(self.beams[beam], word), score=score)

    def banned(self, step: Step) -> list[Extension]:
        """The words that would have repeated an n-gram, with the scores that they lost."""
        log_probs = step.logits[:1, : len(self.beams)].float().log_softmax(-1).cpu()  # (1, K, V)
        bans = torch.zeros_like(log_probs)
        block_repeats(bans, torch.tensor([self.beams]), self.reader.search.no_repeat_ngram)
        totals = log_probs[0] + torch.tensor(self.scores)[:, None]
        places = bans[0].nonzero().tolist()
        return [self.extension(beam, word, float(totals[beam, word])) for beam, word in places]


def pool_of(step: Step) -> dict[tuple[int, ...], float]:
    """The score of each finished summary, by its ids."""
    pool = {}
    for row, score in zip(step.pool[0].tolist(), step.pool_scores[0].tolist(), strict=True):
        if score > -inf:
            pool[tuple(token for token in row if token != -1)] = score
    return pool
