"""What happens between the updates of rteafor.train: logging, validating, saving, stopping."""

import json
import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from math import ceil, isfinite
from typing import Any

import torch

from . import processes, variants
from .console import UserError, note, one_line, progress
from .core import beam, data, rteafor
from .corpus import Pairs
from .hardware import DTYPES, release_memory
from .models import Summarizer
from .run import Run
from .settings import Settings

VALIDATION_ROWS = 2000  # enough to rank checkpoints, for a few percent of the training time
FP16_PATIENCE = 25  # float16 skips an update now and then, while it finds its scale


def prefetched(updates: Iterator[data.Update]) -> Iterator[data.Update]:
    """Tokenize the next update on another thread while the device works on this one."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, updates, None)
        while (update := coming.result()) is not None:
            coming = pool.submit(next, updates, None)
            yield update


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """A signal to stop is noted, so that the update can end and be saved. A second Ctrl-C acts.

    Several processes would each stop at a step of their own, so they rely on the regular saves.
    """
    received: list[int] = []
    alone = processes.WORLD_SIZE == 1
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)  # a closed terminal, unless the run is under nohup

    def defer(number: int, frame: object) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    handlers = {number: signal.signal(number, defer) for number in numbers if alone}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


class Training:
    """One run's training. Every process makes the updates; rank 0 alone has a `run` to write."""

    def __init__(self, settings: Settings, summarizer: Summarizer, run: Run | None) -> None:
        self.settings, self.summarizer, self.run = settings, summarizer, run
        self.device, self.dtype = torch.device(settings.device), DTYPES[settings.precision]
        self.model = summarizer.model.to(self.device)
        self.optimizer = rteafor.make_optimizer(self.model, settings.weight_decay)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=settings.precision == "fp16")
        self.step = 0
        self.skipped = 0  # updates in a row whose gradient was not finite

    def state(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
        }

    def restore(self, state: dict[str, Any] | None) -> None:
        if state is None:
            return
        self.step = state["step"]
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:  # it is empty unless the run was in float16
            self.scaler.load_state_dict(state["scaler"])
        if self.run:
            note(f"Continuing from update {self.step}.")

    def batcher(self, rank: int = 0, world_size: int = 1) -> data.Batcher:
        s, start_id = self.settings, self.model.config.start_id
        lengths = s.max_source_len, s.max_target_len
        tokenizer = self.summarizer.tokenizer
        return data.Batcher(tokenizer, start_id, *lengths, s.max_tokens, rank, world_size)

    def updates(self, pairs: Pairs) -> Iterator[tuple[data.Update, dict[str, float]]]:
        s = self.settings
        batcher = self.batcher(processes.RANK, processes.WORLD_SIZE)
        updates = batcher.updates(pairs, s.batch_size, s.seed, range(self.step + 1, s.steps + 1))
        model, method = variants.choose_method(s, self.summarizer)
        compiled: Any = torch.compile(model, dynamic=True) if s.compile else model
        return rteafor.train(
            processes.synchronized(compiled),
            method,
            prefetched(updates),
            self.optimizer,
            partial(rteafor.learning_rate, peak=s.lr, warmup=s.warmup, steps=s.steps),
            self.scaler,
            self.dtype,
        )

    def fit(self, pairs: Pairs, validation: Pairs) -> None:
        run, s = self.run, self.settings
        self.restore(processes.from_rank_0(run.resume() if run else None))
        if run is None:
            for _, figures in self.updates(pairs):
                processes.averaged(figures)
            return

        if s.method in ("rteafor", "augmentation") and s.augment == "mask":
            self.show_views(pairs[0])
        validation = Pairs(validation.rows[:: ceil(len(validation) / VALIDATION_ROWS)])
        with deferred_signals() as stop, progress("training", s.steps, "update", self.step) as bar:
            for update, figures in self.updates(pairs):
                self.step = update.step
                figures = processes.averaged(figures)
                self.check_gradient(figures["grad_norm"])
                bar.set_postfix(loss=f"{figures['loss']:.3f}", refresh=False)
                bar.update()
                release_memory()
                due = self.step % s.save_every == 0 or self.step == s.steps
                if due:
                    figures["validation_loss"] = self.validate(validation, run)
                run.append_log(log_line(update, figures))
                if self.step == s.steps:
                    run.update_record(best=run.best())  # this marks the training as done
                elif due or stop:
                    run.save_checkpoint(self.state())
                if stop:
                    note(f"Saved at update {self.step}. Type the same command to continue.")
                    raise SystemExit(128 + stop[0])
        self.report(run)

    def check_gradient(self, norm: float) -> None:
        """A finite loss can still have a gradient that is not, so the gradient is what counts."""
        self.skipped = 0 if isfinite(norm) else self.skipped + 1
        if self.skipped > (FP16_PATIENCE if self.scaler.is_enabled() else 0):
            raise self.diverged("gradient")

    def diverged(self, what: str) -> UserError:
        safer = "" if self.settings.precision == "fp32" else ", or continue with --precision fp32"
        return UserError(
            f"The {what} stopped being finite at update {self.step}. Any earlier save is intact. "
            f"Start again with a lower --lr{safer}."
        )

    def validate(self, pairs: Pairs, run: Run) -> float:
        """Measure the validation loss, show a summary, and save the weights if they are best."""
        _, tokenizer, search = self.summarizer
        batcher = self.batcher()
        examples = [batcher.example(*pair) for pair in pairs]
        loss = rteafor.validation_loss(self.model, batcher.micro_batches(examples), self.dtype)
        if not isfinite(loss):
            raise self.diverged("validation loss")
        if improved := loss <= run.best()["validation_loss"]:
            self.summarizer.save(run.model, validation={"step": self.step, "validation_loss": loss})

        batch = batcher.collate(examples[:1], 1).to(self.device)
        [sample] = beam.beam_search(self.model, batch.source, batch.source_mask, search)
        note(f"Update {self.step}: validation loss {loss:.4f}{' (the best so far)' * improved}")
        note(f"  reference: {one_line(pairs[0][1], 400)}")
        note(f"  model:     {one_line(tokenizer.decode(sample), 400)}")
        return loss

    def show_views(self, pair: tuple[str, str]) -> None:
        tokenizer, mask = self.summarizer.tokenizer, self.summarizer.mask_id
        if mask != tokenizer.mask_id:
            note(f"This model has no <mask> embedding, so <unk> (id {mask}) stands in for it.")
        if self.settings.first_rate or self.settings.rate < 1:
            return  # no one pair of views is typical
        batcher = self.batcher()
        prefix = batcher.collate([batcher.example(*pair)], 1).prefix[0]
        torch.manual_seed(self.settings.seed)
        masked = rteafor.mask_tokens(prefix, mask, self.settings.beta, tokenizer.bos)
        note("The decoder sees each summary twice:")
        for name, view in ("true:  ", prefix), ("masked:", masked):
            words = ["<mask>" if i == mask else tokenizer.decode([i]) for i in view.tolist()]
            note(f"  {name} {one_line(' '.join(words), 400)}")

    def report(self, run: Run) -> None:
        lines = [json.loads(line) for line in run.log.read_bytes().splitlines()]
        seen = sum(line["examples"] for line in lines)
        documents = sum(line["truncated_documents"] for line in lines) / seen
        summaries = sum(line["truncated_summaries"] for line in lines) / seen
        note(
            f"Truncated in training: {documents:.1%} of documents (--max-source-len) and "
            f"{summaries:.1%} of summaries (--max-target-len)."
        )


def log_line(update: data.Update, figures: dict[str, float]) -> dict[str, float | None]:
    return {
        "step": update.step,
        **{name: x if isfinite(x) else None for name, x in figures.items()},  # JSON has no NaN
        "examples": len(update.examples),
        "truncated_documents": sum(example.source.truncated for example in update.examples),
        "truncated_summaries": sum(example.target.truncated for example in update.examples),
    }
