"""Training, from a plan to a finished run: choose the rows, find the run, make what is left."""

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
from .folder import AFRESH, FORMAT_VERSION, Run, first_format, folder_for, has_begun, read_record
from .identity import Identity, find_folder, namesakes
from .plan import Plan, make_plan

ARITHMETIC = ["device", "precision", "max_tokens"]  # they change only rounding and random draws


class Inputs(NamedTuple):
    """A run's rows."""

    data: TrainingData  # those that it trains and validates on
    decoded: list[Row]  # those that it summarizes afterwards
    fingerprints: dict[str, str]


def read_inputs(plan: Plan, version: int) -> Inputs:
    """As a run that began in this format has them."""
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

    def __init__(self, typed: Flags) -> None:
        self.began = time.monotonic()
        self.plan = make_plan(typed)
        self.inputs_by_format: dict[int, Inputs] = {}
        self.is_machine_checked = False

        # What can be refused is refused before the next download. A run that may be finished
        # already is not refused for its machine, so that its results can be seen anywhere.
        is_new = not self.may_have_begun()
        if is_new:
            self.check_room()
        self.version = self.format_of_out()
        self.inputs_in(self.version)
        if is_new:
            self.check_machine()
        self.start = self.load_start()
        self.model_fingerprints = self.fingerprint_start()

    # ---- Which run is this? ----------------------------------------------------------------------

    def may_have_begun(self) -> bool:
        options = self.plan.options
        if options.out:
            return Path(options.out).expanduser().exists()
        method = self.plan.method.name.rpartition(":")[2]
        return bool(namesakes(folder_for(options.dataset, method, key=None)))

    def format_of_out(self) -> int:
        """That in which the run in --out began. Any other run is first taken to be of today's."""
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

    def load_start(self) -> Summarizer | None:
        """The starting model. One from scratch is made later, when it is sure to be needed."""
        options = self.plan.options
        start = None if models.scratch_config(options) else models.load(options.model)
        scored_rows(self.inputs.decoded, start.learned if start else set(), options.split)
        return start

    def fingerprint_start(self) -> dict[int, str]:
        """By format. A model from scratch is told by its config: its weights vary with the CPU."""
        config = self.plan.config
        model = models.fingerprint(self.start) if self.start else repr(config)
        positions = max(config.max_positions, self.plan.search.max_len)
        since_format_2 = digest([model, str(positions)])
        in_format_1 = old_formats.model_fingerprint_of_format_1(self.start or config)
        return {1: in_format_1, 2: since_format_2, FORMAT_VERSION: since_format_2}

    def identity_in(self, version: int) -> Identity:
        inputs = self.inputs_in(version)
        settings = self.plan.deciding_settings(len(inputs.data.pairs))
        if version < FORMAT_VERSION and settings["save_every"] is None:
            del settings["save_every"]  # those runs recorded it even where nobody had typed it
        fingerprints = inputs.fingerprints | {"starting model": self.model_fingerprints[version]}
        return Identity(settings, fingerprints, self.plan.method.code)

    def folder(self) -> Path:
        options = self.plan.options
        if options.out:
            return Path(options.out).expanduser()
        own = self.identity_in(FORMAT_VERSION).own_folder(options.dataset)
        return find_folder(own, self.identity_in, self.plan.typed)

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

    def check_room(self) -> None:
        plan = self.plan
        checks.check_room(plan.options.model, plan.config, plan.recipe, plan.machine)

    def check_machine(self) -> None:
        if not self.is_machine_checked:
            plan = self.plan
            self.check_room()
            is_chosen = "device" in plan.typed
            pairs = self.inputs.data.pairs
            checks.check_cpu_time(plan.config, plan.recipe, plan.machine, pairs, is_chosen)
            self.is_machine_checked = True

    # ---- Making it. ------------------------------------------------------------------------------

    def finish(self) -> Evaluation | None:
        """Train if need be. Returns the trained model, except in processes that only help."""
        if RANK > 0:
            with processes.joined(self.plan.machine.device):
                self.version, has_updates_left = from_rank_0(None)
                if has_updates_left:
                    self.train(None)
            return None

        run = self.open_run()
        with nullcontext() if run.has_finished_training() else run.claimed():
            # Another process may have worked in the folder until we claimed it.
            self.identity_in(self.version).check(run, self.plan.typed)
            has_updates_left = not run.has_finished_training()
            with processes.joined(self.plan.machine.device):
                from_rank_0((self.version, has_updates_left))
                if has_updates_left:
                    self.train(run)
            self.start = None  # the search needs the memory
            gc.collect()
            return self.trained(run)

    def train(self, run: Run | None) -> None:
        """Nothing is written until all that the folder holds has been read and found to fit."""
        self.check_machine()
        state: Json = {}
        if run:
            self.plan.announce(run)
            checks.check_disk(run.folder, self.plan.config)
            state = run.read_checkpoint()
        state = from_rank_0(state)
        done = state["step"]

        trainer = self.make_trainer(run, state)
        with reading(run.checkpoint if run else "The checkpoint", AFRESH):
            checkpointing.restore(trainer, state)
        del state  # it is three times the model's size
        processes.take_weights_from_rank_0(trainer.model)
        if run is None:
            checkpointing.help_to_train(trainer, done)
            return

        log_length = run.log_bytes_until(done)
        best = checkpointing.restore_best(trainer, run)
        self.take_over(run, trainer)
        run.cut_log(log_length)  # the updates after the checkpoint will be made again
        checkpointing.share_hashes(best, trainer, run)
        del best
        checkpointing.train_and_save(trainer, run, done)

    def make_trainer(self, run: Run | None, state: Json) -> Trainer:
        plan = self.plan
        data = self.inputs.data
        summarizer = self.starting_model(state.get("vocabulary"))
        if state["step"] == 0:
            text_checks.check_pairs(summarizer.tokenizer, data.pairs, plan.recipe)
        if run is None:
            data = data._replace(validation=[])  # rank 0 validates alone
        elif "version_1" in run.record:  # release 0.2 went on with it, on other rows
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

    def starting_model(self, vocabulary: bytes | None) -> Summarizer:
        """A model from scratch goes on with the vocabulary in its checkpoint, if it has one."""
        if self.start:
            return self.start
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
        documents = [row.document for row in self.inputs.decoded]
        saves = checkpointing.save_costs(self.plan.config, recipe, run)
        recipe = time_budget.fit_into_hours(trainer_for, recipe, self.began, documents, saves)
        note(
            f"{recipe.steps} updates fit. To repeat this run, type --steps {recipe.steps} for "
            "--hours."
        )
        return recipe

    def take_over(self, run: Run, trainer: Trainer) -> None:
        """Record that this command, this code and this machine make the next updates."""
        news = run.circumstances()
        news["code"] = appended(run.record["code"], run.code)
        news["trained_with"] = appended(trained_with(run), pick(ARITHMETIC, run.settings))
        if trainer.recipe.hours is not None:
            news["updates"] = trainer.recipe.steps
        run.update_record(**news)

    def trained(self, run: Run) -> Evaluation:
        """The weights that validated best, with the search of this command."""
        summarizer = models.load(run.model)
        summarizer.search = replace(summarizer.search, **pick(SEARCH, vars(self.plan.search)))
        summarizer.learned |= self.inputs.data.hashes  # an earlier release kept fewer
        if run.checkpoint.exists():  # only now is the model known to be whole
            run.checkpoint.unlink(missing_ok=True)
        if run.record["code"][-1] != run.code:
            with run.claimed():
                run.update_record(code=[*run.record["code"], run.code])

        note(f"Using the weights of update {run.record['best']['step']}.")
        used = pick(self.plan.typed, trained_with(run)[-1])
        if other := {name: value for name, value in used.items() if value != run.settings[name]}:
            notice(
                f"They were trained with {' '.join(spelled(other))}. To train them again as typed, "
                "name a new folder with --out."
            )
        return Evaluation(run, summarizer, self.plan.machine, self.inputs.decoded)


def trained_with(run: Run) -> list[Flags]:
    """The ARITHMETIC of each machine that has made updates. Old formats kept only the last."""
    return run.record.get("trained_with") or [pick(ARITHMETIC, run.record["settings"])]


def appended(history: Sequence[object], latest: object) -> list[object]:
    return list(history) if history[-1] == latest else [*history, latest]
