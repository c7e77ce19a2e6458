"""Training, from flags to a finished run: plan, read the data, make the updates that are left."""

import time
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from ... import Recipe, Summarizer, Trainer, make_recipe, untrained, unused_settings
from ...support.inputs import as_pairs
from ...support.leakage import digest, without_held_out
from ...support.messages import reading
from ...support.settings import SEARCH, choose, pick
from ...support.time_budget import updates_that_fit
from ...support.tokenizer import PegasusTokenizer
from ..console import note
from ..files import corpus, demo
from ..files.columns import Columns
from ..machine import hardware, processes, sizing
from ..machine.processes import RANK, WORLD_SIZE, from_rank_0
from ..options import NAMES, READING, Flags, announce, options_of
from . import ablations, checkpointing, code, models, old_formats
from .evaluating import Evaluation, scored_rows
from .folder import AFRESH, Run, folder_for
from .identity import Identity, has_begun, namesakes


class Plan:
    """All that can be decided or refused before a large download."""

    def __init__(self, typed: Flags) -> None:
        self.typed, (self.options, preset) = typed, options_of(typed)
        self.method, method, self.code = code.method_of(typed.get("method", "rteafor"))
        self.variant = ablations.variant_of(typed, method)
        self.config = models.from_scratch(self.options) or models.configuration(self.options.model)
        self.recipe, self.search = make_recipe(self.config, preset, typed | {"method": method})
        self.machine = sizing.fit(typed, self.config, self.search, self.variant.encoder_passes)


class Job(Plan):
    """A plan with its data and its starting model, which together name its run."""

    def __init__(self, typed: Flags) -> None:
        self.began = time.monotonic()
        super().__init__(typed)
        options = self.options
        # If there can be no earlier run, the machine is checked before the downloads too.
        named = folder_for(options.dataset, self.method.rpartition(":")[2], None)
        is_first = not (Path(options.out).exists() if options.out else namesakes(named))
        if is_first:
            sizing.check_room(options.model, self.config, self.recipe, self.machine)
        splits = corpus.load(options.dataset, choose(Columns(), typed))
        splits["train"] = splits["train"][: options.train_limit]
        pairs, self.validation = (
            as_pairs([(row.document, row.summary) for row in splits[name]], name)
            for name in ("train", "validation")
        )
        held_out = (row.document for name in ("validation", "test") for row in splits[name])
        self.pairs = without_held_out(pairs, held_out)
        self.rows = splits[options.split][: options.limit]
        self.check_time = cache(self.check_cpu_time)
        if is_first:
            self.check_time()

        # A model from nothing is told by its config: its weights are the seed's, but vary by CPU.
        self.start = start = None if models.from_scratch(options) else models.load(options.model)
        scored_rows(self.rows, start.learned if start else set(), options.split)
        positions = max(self.config.max_positions, self.search.max_len)
        model = models.fingerprint(start) if start else repr(self.config)
        fingerprints = {f"{name} data": corpus.fingerprint(splits[name]) for name in splits}
        fingerprints["starting model"] = digest([model, str(positions)])

        training = vars(self.recipe.for_rows(len(self.pairs))) | {"method": self.method}
        training |= vars(self.variant)
        del training["epochs"]  # by now they have become steps
        chores = pick(SEARCH, vars(self.search)) | pick(READING, typed) | vars(self.machine)
        self.settings = pick(NAMES["train"], vars(options) | training | chores)
        earlier = cache(lambda: old_formats.fingerprints(self.settings, self.start))
        self.identity = Identity(training, fingerprints, self.code, earlier)

    def check_cpu_time(self) -> None:
        """A token is about four characters, and the backward pass takes twice the forward one."""
        recipe, pairs = self.recipe.for_rows(len(self.pairs)), self.pairs
        S = fmean(min(len(document) / 4, recipe.max_source_len) for document, _ in pairs)
        T = fmean(min(len(summary) / 4, recipe.max_target_len) for _, summary in pairs)
        rows = recipe.steps * min(recipe.batch_size, len(pairs))
        flops = 3 * rows * sizing.forward_flops(self.config, S, T, rows=2)
        if self.machine.device == "cpu" and recipe.hours is None:
            hardware.check_cpu_time(flops, self.machine.precision, "device" in self.typed)

    def finish(self) -> Evaluation | None:
        """Train if need be. Returns the trained model, except in processes that only help."""
        run = None
        if RANK == 0:
            run = Run(self.identity.folder(self.typed), "train", self.settings, self.code)
        is_done = run and not self.identity.check(run, self.typed) and "best" in run.record
        with run.claimed() if run and not is_done else nullcontext():
            with processes.joined(self.machine.device):
                if from_rank_0(bool(run and not is_done and self.take_over(run))):
                    self.train(run)
            self.start = None  # the search needs the memory
            return self.trained(run) if run else None

    def take_over(self, run: Run) -> bool:
        """Make it this code's run. Returns whether there are updates left to make."""
        record = run.record
        if self.identity.check(run, self.typed):
            earlier = {"version_1": dict(record)} if record["format_version"] == 1 else {}
            record |= earlier | {"code": [*record["code"], self.code]}
        elif not has_begun(run.folder) and "saved_step" not in record:
            record |= {"code": [self.code]}
        run.update_record(fingerprints=self.identity.fingerprints)
        return "best" not in record

    def starting_model(self) -> Summarizer:
        if self.config is demo.CONFIG:
            return demo.untrained(self.pairs, self.recipe.seed)
        return self.start or untrained(self.pairs, seed=self.recipe.seed)

    def train(self, run: Run | None) -> None:
        sizing.check_room(self.options.model, self.config, self.recipe, self.machine)
        self.check_time()
        summarizer, state = self.starting_model(), dict[str, Any]()
        if run:
            hidden = unused_settings(self.recipe.method)
            hidden += [] if self.recipe.hours is None else ["steps", "warmup"]  # not yet known
            announce(self.settings | dict.fromkeys(hidden) | {"out": run.folder})
            sizing.check_disk(run.folder, self.config)
            state = run.resume()
            if "version_1" in run.record:
                summarizer.learned |= old_formats.learned(run.folder)
        # Another version of SentencePiece might have learned another vocabulary.
        if "vocabulary" in (state := from_rank_0(state)):
            summarizer.tokenizer = PegasusTokenizer(state["vocabulary"])
        method = ablations.method_for(self.recipe.method, self.variant, summarizer)
        recipe, validation = replace(self.recipe, method=method), self.validation if run else []
        trainer = Trainer(
            summarizer, self.pairs, validation, recipe, self.search, self.machine, RANK, WORLD_SIZE
        )
        if recipe.hours is not None:
            self.fit_into_hours(trainer, recipe, run, state["step"])
        with reading(run.checkpoint if run else "The checkpoint", AFRESH):
            for name in checkpointing.PARTS if (done := state["step"]) else ():
                if state[name]:  # the scaler's is empty unless the run was in float16
                    getattr(trainer, name).load_state_dict(state[name])
        del state
        processes.take_weights_from_rank_0(trainer.model)
        checkpointing.follow(trainer, run, done)

    def fit_into_hours(self, trainer: Trainer, recipe: Recipe, run: Run | None, done: int) -> None:
        """The count is fixed once, and is recorded, so that the run resumes exactly."""
        if done:
            steps = from_rank_0(run and run.record["updates"])
        else:
            saves = checkpointing.seconds_to_save(trainer, run) if run else (0, 0)
            rows = [(row.document, row.summary) for row in self.rows] if run else []
            steps = updates_that_fit(trainer, self.began, self.options.save_every, rows, *saves)
        trainer.reset(replace(recipe, steps=steps))
        if run:
            run.update_record(updates=steps)
            note(f"{steps} updates fit. To repeat this run, type --steps {steps} for --hours.")

    def trained(self, run: Run) -> Evaluation:
        """The weights that validated best, which take on the search of this command."""
        summarizer = models.load(run.model)
        search = replace(summarizer.search, **pick(SEARCH, vars(self.search)))
        if search != summarizer.search:
            with run.claimed():
                replace(summarizer, search=search).save(run.model)
        if run.checkpoint.exists():  # now that the model is known to be whole
            run.checkpoint.unlink()
        summarizer.search = search
        note(f"Using the weights of update {run.record['best']['step']}.")
        return Evaluation(run, summarizer, self.machine, self.rows)
