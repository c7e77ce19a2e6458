"""The page's third part: the real search, step by step, with the rule behind each decision."""

from math import inf

import torch

from ...beam import Step, beam_search, block_repeats
from ...support.messages import UserError
from .contents import Candidate, SearchStep
from .reader import Reader


class RecordedSearch:
    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.search = reader.search
        self.eos_id = reader.model.config.eos_id
        self.steps: list[SearchStep] = []
        self.plain_overtakings: list[int] = []  # the steps of those where no leader repeats <s>
        self.beams = [[reader.model.config.start_id]]  # those of the step before, best first
        self.scores = [0.0]
        self.pool: list[tuple[int, ...]] = []  # that of the step before
        [pool] = beam_search(
            reader.model, reader.source, reader.source_mask, self.search, watch=self.record
        )
        if not pool:
            raise UserError("The model's predictions are not finite. Use an earlier save.")
        self.written = reader.summarizer.text(pool[0])
        self.steps[-1]["notes"].append(self.why_it_stopped(len(pool)))

    @property
    def length(self) -> int:
        """Of the beams that are being extended, with their start token."""
        return len(self.beams[0])

    def record(self, step: Step) -> None:
        rows = step.candidates[0].tolist()
        totals = step.scores[0].tolist()
        possible = [rank for rank, total in enumerate(totals) if total > -inf]
        candidates = [self.candidate(step, rank) for rank in possible]
        kept = [rank for rank in possible if candidates[rank]["fate"] == "beam"]

        notes = []
        if forced := self.forced():
            notes.append(forced)
        else:
            candidates += self.banned(step, lowest=totals[possible[-1]])
        has_new_leader = bool(kept) and candidates[kept[0]]["beam"] != 0
        has_new_leader &= candidates[0]["fate"] == "beam"  # a leader that ends is not overtaken
        if has_new_leader:
            now = self.quoted(rows[kept[0]])
            before = self.quoted(self.beams[0])
            notes.append(f"A beam overtakes: {now} now leads, and {before} led before.")
            if not self.repeats_bos(rows[kept[0]]) and not self.repeats_bos(self.beams[0]):
                self.plain_overtakings.append(self.length)

        for ids in self.pool:
            if ids not in pool_of(step):
                rule = f"the pool keeps only its best {self.search.beam_size}"
                notes.append(f"{self.quoted(list(ids))} leaves, because {rule}.")

        self.pool = list(pool_of(step))
        candidates.sort(key=lambda candidate: -candidate["score"])
        step_shown = SearchStep(candidates=candidates, notes=notes, has_new_leader=has_new_leader)
        self.steps.append(step_shown)
        self.beams = [rows[rank] for rank in kept]
        self.scores = [totals[rank] for rank in kept]

    def repeats_bos(self, beam: list[int]) -> bool:
        """A tuned bart-large often begins <s> <s>, which adds nothing to its text."""
        return sum(token in self.reader.tokenizer.bos for token in beam[1:]) > 1

    def candidate(self, step: Step, rank: int) -> Candidate:
        K = self.search.beam_size
        row = step.candidates[0, rank].tolist()
        *beam, word = row
        has_ended = word == self.eos_id or len(row) == self.search.max_len
        pool_score = pool_of(step).get(tuple(row))

        found = self.dropped(self.beams.index(beam), word, float(step.scores[0, rank]))
        if pool_score is not None:
            found["fate"] = "pool"
            found["pool_score"] = pool_score
        elif has_ended and rank < K:
            found["reason"] = f"the pool is full, and its {K} are better"
        elif has_ended:
            found["reason"] = f"an ending must be among the top {K} candidates"
        elif rank in step.kept[0].tolist():
            found["fate"] = "beam"
        else:
            found["reason"] = f"only the top {K} go on"
        return found

    def dropped(self, beam: int, word: int, score: float) -> Candidate:
        text = self.reader.spelled(self.beams[beam], word)
        return Candidate(
            beam=beam, word=text, score=score, fate="dropped", reason="", pool_score=None
        )

    def forced(self) -> str:
        """What to say of a step in which the search chooses nothing."""
        search = self.search
        if self.length == search.max_len - 1 and search.forced_eos is not None:
            return f"The ending is forced, because max_len is {search.max_len} tokens."
        if self.length == 1 and search.forced_bos is not None:
            return "The first token is forced, because every summary of this model begins with it."
        return ""

    def banned(self, step: Step, lowest: float) -> list[Candidate]:
        """The words that a rule took out, with the scores that they would have had."""
        log_probs = step.logits[:1, : len(self.beams)].float().log_softmax(-1).cpu()  # (1, K, V)
        totals = log_probs[0] + torch.tensor(self.scores)[:, None]
        size = self.search.no_repeat_ngram
        bans = torch.zeros_like(log_probs)
        block_repeats(bans, torch.tensor([self.beams]), size)

        reasons = {}
        for beam, word in bans[0].nonzero().tolist():
            ngram = self.quoted([*self.beams[beam], word], last=size)
            reasons[beam, word] = f"it would repeat {ngram}"
        if self.length < self.search.min_len:
            too_short = f"too short: a summary may not end before {self.search.min_len} tokens"
            for beam in range(len(self.beams)):
                if totals[beam, self.eos_id] >= lowest:  # else the ban made no difference
                    reasons[beam, self.eos_id] = too_short

        found = []
        for (beam, word), reason in reasons.items():
            candidate = self.dropped(beam, word, float(totals[beam, word]))
            candidate["fate"] = "banned"
            candidate["reason"] = reason
            found.append(candidate)
        return found

    def quoted(self, ids: list[int], last: int = 6) -> str:
        """The last few tokens of a beam, without its start token."""
        places = range(max(1, len(ids) - last), len(ids))
        text = "".join(self.reader.spelled(ids[:place], ids[place]) for place in places)
        return f"“{text.strip()}”"

    def why_it_stopped(self, finished: int) -> str:
        search = self.search
        if len(self.steps) == search.max_len - 1:
            return f"The search stops, because max_len is {search.max_len} tokens."
        if finished < search.beam_size:
            return "The search stops, because no beam is left."
        if search.early_stopping:
            return f"The search stops, because all {finished} places in the pool are taken."
        return "The search stops, because the pool is full, and no beam is good enough to enter it."


def pool_of(step: Step) -> dict[tuple[int, ...], float]:
    """The score of each finished summary, by its ids."""
    pool = {}
    for row, score in zip(step.pool[0].tolist(), step.pool_scores[0].tolist(), strict=True):
        if score > -inf:
            pool[tuple(token for token in row if token != -1)] = score
    return pool
