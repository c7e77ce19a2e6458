"""The `train` command: read the rows, find the run's folder, and make the updates that remain.

A folder says in which format version its run began. Older versions chose their rows by other rules
(old_formats.py), so the rows and their fingerprints depend on that version.

Under torchrun there are several processes. The first, rank 0, alone has a `run` to read and write.
"""

import gc
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ... import Recipe, Summarizer, Trainer, untrained
from ...data import Pair
from ...support import leakage, text_checks, time_budget
from ...support.hashing import digest
from ...support.leakage import TrainingData
from ...support.messages import notice, reading
from ...support.settings import SEARCH, pick
from ...support.stored import Json
from ...support.tiny import from_scratch
from ...support.tokenizer import PegasusTokenizer
from ..console import note
from ..files import corpus, demo
from ..files.corpus import Splits
from ..files.rows import Row
from ..machine import checks, processes
from ..machine.processes import RANK, from_rank_0
from ..options import Flags, spelled
from . import ablations, checkpointing, models, old_formats
from .evaluating import Evaluation, scored_rows
from .folder import (
    FORMAT_VERSION,
    START_AFRESH,
    Run,
    first_format,
    folder_for,
    has_begun,
    read_record,
)
from .identity import Identity, find_folder, runs_named_like, short_name
from .plan import Plan, make_plan

# These change only rounding and random draws, so another value does not make another run.
HARDWARE_SETTINGS = ["device", "precision", "max_tokens"]


class Inputs(NamedTuple):
    """A run's rows."""

    data: TrainingData  # those that it trains and validates on
    to_summarize: list[Row]  # after training
    fingerprints: dict[str, str]


def read_inputs(plan: Plan, version: int) -> Inputs:
    """Read the rows as this format version does."""
    options = plan.options
    if version < FORMAT_VERSION:
        splits = old_formats.load_splits(version, vars(options) | vars(plan.columns))
        data = old_formats.training_data(version, splits)
        fingerprints = old_formats.data_fingerprints(version, splits)
    else:
        splits = corpus.load_splits(options.dataset, plan.columns)
        splits["train"] = splits["train"][: options.train_limit]
        data = training_data(splits)
        fingerprints = {
            "train data": fingerprint(data.pairs),
            "validation data": fingerprint(data.validation),
            "test data": corpus.fingerprint(splits["test"]),
        }
    return Inputs(data, splits[options.split][: options.limit], fingerprints)


def training_data(splits: Splits) -> TrainingData:
    pairs = corpus.pairs_of(splits, "train")
    validation = corpus.pairs_of(splits, "validation")
    held_out = [(row.document, row.references) for row in splits["validation"] + splits["test"]]
    return leakage.training_data(pairs, validation, held_out)


def fingerprint(pairs: list[Pair]) -> str:
    texts = (f"{len(text)} {text}" for text in chain.from_iterable(pairs))
    return f"{len(pairs)} rows, {digest(texts)}"


class Job:
    """A plan with its data and its starting model, which together name its run."""

    def __init__(self, flags: Flags) -> None:
        self.began = time.monotonic()
        self.plan = make_plan(flags)
        self.inputs_by_format: dict[int, Inputs] = {}
        self.is_machine_checked = False

        # The data and the model may be large downloads, so each check comes as early as it can.
        # An existing run may be finished and need no GPU, so only a new one checks the machine now.
        is_new = not self.may_have_begun()
        if is_new:
            self.check_gpu_memory()
        self.version = self.version_of_out_folder()
        self.inputs_in(self.version)  # this reads and checks the data
        if is_new:
            self.check_machine()
        self.initial_model = self.load_initial_model()
        self.model_fingerprints = self.fingerprint_initial_model()

    # ---- Which run is this? ----------------------------------------------------------------------

    def may_have_begun(self) -> bool:
        """Whether --out exists, or else any run of this data set and method."""
        options = self.plan.options
        if options.out:
            return Path(options.out).expanduser().exists()
        method = short_name(self.plan.method.name)
        example = folder_for(options.dataset, method, key=None)  # only its hash is made up
        return bool(runs_named_like(example))

    def version_of_out_folder(self) -> int:
        """The format version in which the run in --out began, or else the current one."""
        if self.plan.options.out and RANK == 0:
            folder = Path(self.plan.options.out).expanduser()
            record = read_record(folder)
            if record and record["command"] == "train" and has_begun(folder):
                return first_format(record)
        return FORMAT_VERSION

    def inputs_in(self, version: int) -> Inputs:
        if version not in self.inputs_by_format:
            self.inputs_by_format[version] = read_inputs(self.plan, version)
        return self.inputs_by_format[version]

    @property
    def inputs(self) -> Inputs:
        return self.inputs_in(self.version)

    def load_initial_model(self) -> Summarizer | None:
        """The starting model. One from scratch is made later, when it is sure to be needed."""
        options = self.plan.options
        model = None if models.scratch_config(options) else models.load(options.model)
        # This refuses the run now, and not after training, if it would have no rows to score.
        scored_rows(self.inputs.to_summarize, model.learned if model else set(), options.split)
        return model

    def fingerprint_initial_model(self) -> dict[int, str]:
        """Its fingerprint in each format version.

        A model from scratch is identified by its config, since its random weights vary by CPU.
        """
        config = self.plan.config
        model = models.fingerprint(self.initial_model) if self.initial_model else repr(config)
        # A model from scratch is given more positions if its summaries need them.
        positions = max(config.max_positions, self.plan.search.max_len)
        since_format_2 = digest([model, str(positions)])
        in_format_1 = old_formats.model_fingerprint_of_format_1(self.initial_model or config)
        return {1: in_format_1, 2: since_format_2, 3: since_format_2}

    def identity_in(self, version: int) -> Identity:
        inputs = self.inputs_in(version)
        settings = self.plan.deciding_settings(len(inputs.data.pairs))
        if version < FORMAT_VERSION and settings["save_every"] is None:
            del settings["save_every"]  # old runs stored a default for it, so do not compare it
        fingerprints = inputs.fingerprints | {"starting model": self.model_fingerprints[version]}
        return Identity(settings, fingerprints, self.plan.method.code)

    def folder(self) -> Path:
        options = self.plan.options
        if options.out:
            return Path(options.out).expanduser()
        default = self.identity_in(FORMAT_VERSION).default_folder(options.dataset)
        return find_folder(default, self.identity_in, self.plan.typed)

    def open_run(self) -> Run:
        folder = self.folder()
        record = read_record(folder)
        if record and record["command"] == "train" and has_begun(folder):
            self.version = first_format(record)
        identity = self.identity_in(self.version)
        settings = self.plan.all_settings(len(self.inputs.data.pairs))
        run = Run(folder, "train", settings, identity.code, identity.fingerprints)
        identity.check(run, self.plan.typed)
        return run

    # ---- Will the machine do? --------------------------------------------------------------------

    def check_gpu_memory(self) -> None:
        plan = self.plan
        checks.check_gpu_memory(plan.options.model, plan.config, plan.recipe, plan.machine)

    def check_machine(self) -> None:
        if not self.is_machine_checked:
            plan = self.plan
            self.check_gpu_memory()
            is_chosen = "device" in plan.typed
            pairs = self.inputs.data.pairs
            checks.check_cpu_time(plan.config, plan.recipe, plan.machine, pairs, is_chosen)
            self.is_machine_checked = True

    # ---- Making it. ------------------------------------------------------------------------------

    def train_if_needed(self) -> Evaluation | None:
        """Train if need be. Rank 0 returns the trained model, ready to be evaluated."""
        if RANK > 0:
            with processes.joined(self.plan.machine.device):
                self.version, has_updates_left = from_rank_0(None)  # receive them
                if has_updates_left:
                    self.train(None)
            return None

        run = self.open_run()
        lock = nullcontext() if run.has_finished_training() else run.locked()
        with lock:
            # Check again, since another process may have worked in the folder until we locked it.
            self.identity_in(self.version).check(run, self.plan.typed)
            has_updates_left = not run.has_finished_training()
            with processes.joined(self.plan.machine.device):
                from_rank_0((self.version, has_updates_left))  # send them to the other ranks
                if has_updates_left:
                    self.train(run)
            self.initial_model = None  # the search needs the memory
            gc.collect()
            return self.trained(run)

    def train(self, run: Run | None) -> None:
        """Begin or resume. All the saved files are read and checked before any is changed."""
        self.check_machine()
        state: Json = {}
        if run:
            self.plan.announce(run)
            checks.check_disk(run.folder, self.plan.config)
            state = run.read_checkpoint()
        state = from_rank_0(state)
        done = state["step"]

        trainer = self.make_trainer(run, state)
        file_name = run.checkpoint if run else "The checkpoint"
        with reading(file_name, remedy=START_AFRESH):  # any error means that the file is damaged
            checkpointing.restore(trainer, state)
        del state  # it is three times the model's size
        processes.take_weights_from_rank_0(trainer.model)
        if run is None:
            checkpointing.train_without_saving(trainer, done)
            return

        log_length = run.log_bytes_until(done)
        best = checkpointing.restore_best(trainer, run)
        self.take_over(run, trainer)
        run.cut_log(log_length)  # the updates after the checkpoint will be made again
        checkpointing.merge_learned_hashes(best, trainer, run)
        del best
        checkpointing.train_and_save(trainer, run, done)

    def make_trainer(self, run: Run | None, state: Json) -> Trainer:
        plan = self.plan
        data = self.inputs.data
        summarizer = self.model_to_train(state.get("vocabulary"))
        if state["step"] == 0:
            text_checks.check_pairs(summarizer.tokenizer, data.pairs, plan.recipe)
        if run is None:
            data = data._replace(validation=[])  # rank 0 validates alone
        elif "version_1" in run.record:
            # This run began on the rows of format 1, and went on with others. It has learned both.
            summarizer.learned |= old_formats.learned(run.folder)

        method = ablations.method_for(plan.recipe, plan.variant, summarizer)
        recipe = replace(plan.recipe, method=method)
        trainer_for = partial(Trainer, summarizer, data, search=plan.search, machine=plan.machine)
        if recipe.hours is None:
            return trainer_for(recipe)
        if state["step"] > 0:  # the count was fixed when the run began, so it resumes exactly
            steps = from_rank_0(run.record["updates"] if run else None)
            return trainer_for(replace(recipe, steps=steps))
        return trainer_for(self.fit_into_hours(trainer_for, recipe, run))

    def model_to_train(self, vocabulary: bytes | None) -> Summarizer:
        """A model from scratch goes on with the vocabulary in its checkpoint, if it has one."""
        if self.initial_model:
            return self.initial_model
        config, seed = self.plan.config, self.plan.recipe.seed
        if vocabulary:
            return from_scratch(config, PegasusTokenizer(vocabulary), seed)
        if config is demo.CONFIG:
            return demo.untrained(self.inputs.data.pairs, seed)
        return untrained(self.inputs.data.pairs, seed=seed)

    def fit_into_hours(
        self, trainer_for: partial[Trainer], recipe: Recipe, run: Run | None
    ) -> Recipe:
        if run is None:
            return time_budget.fit_into_hours(trainer_for, recipe, self.began)
        documents = [row.document for row in self.inputs.to_summarize]
        saves = checkpointing.save_costs(self.plan.config, recipe, run)
        recipe = time_budget.fit_into_hours(trainer_for, recipe, self.began, documents, saves)
        note(
            f"{recipe.steps} updates fit. To repeat this run, type --steps {recipe.steps} in place "
            "of --hours."
        )
        return recipe

    def take_over(self, run: Run, trainer: Trainer) -> None:
        """Record that this command, this code and this machine make the next updates."""
        changes = run.environment()
        changes["code"] = append_if_changed(run.record["code"], run.code)
        changes["trained_with"] = append_if_changed(
            trained_with(run), pick(HARDWARE_SETTINGS, run.settings)
        )
        if trainer.recipe.hours is not None:
            changes["updates"] = trainer.recipe.steps
        run.update_record(**changes)

    def trained(self, run: Run) -> Evaluation:
        """The weights that validated best, with the search of this command."""
        summarizer = models.load(run.model)
        summarizer.search = replace(summarizer.search, **pick(SEARCH, vars(self.plan.search)))
        summarizer.learned |= self.inputs.data.hashes  # an older release's model lacks some
        # The model has loaded, so it is whole, and the checkpoint can go.
        if run.checkpoint.exists():
            run.checkpoint.unlink()
        if run.record["code"][-1] != run.code:
            with run.locked():
                run.update_record(code=[*run.record["code"], run.code])

        note(f"Using the weights of update {run.record['best']['step']}.")
        note_other_hardware(run, self.plan.typed)
        return Evaluation(run, summarizer, self.plan.machine, self.inputs.to_summarize)


def note_other_hardware(run: Run, flags: Flags) -> None:
    """A finished run is not trained again for another --precision, say. So we tell the user."""
    differing = {}
    for name, used in trained_with(run)[-1].items():
        if name in flags and used != run.settings[name]:
            differing[name] = used
    if differing:
        remedy = "To train them again with today's flags, name a new folder with --out."
        notice(f"These weights were trained with {' '.join(spelled(differing))}. {remedy}")


def trained_with(run: Run) -> list[Flags]:
    """The HARDWARE_SETTINGS of each machine that made updates. Old formats kept only the last."""
    return run.record.get("trained_with") or [pick(HARDWARE_SETTINGS, run.record["settings"])]


def append_if_changed(history: Sequence[object], latest: object) -> list[object]:
    return list(history) if history[-1] == latest else [*history, latest]
