"""The choice of device, precision and sizes, on stand-ins for cards that need not be present."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pages
import pytest
import tiny
import torch

import rteafor
from bench import memory
from bench.workload import RANDOM
from rteafor import UserError, data
from rteafor.beam import Search
from rteafor.support import sizing
from rteafor.support import summarizer as summarizer_module
from rteafor.support.devices import Machine
from rteafor.support.leakage import TrainingData
from rteafor.support.messages import is_out_of_memory
from rteafor.support.run import TrainingRun
from rteafor.support.validation import Validation

BART, PEGASUS = RANDOM.values()
TESTED = re.search("torch==.*", pages.read("constraints.txt"))[0]
PIP = ".*" + re.escape(f" -m pip install {TESTED}")
BASE = sizing.as_bart_base(BART)


@pytest.mark.parametrize(
    ("capability", "family", "expected"),
    [
        ((9, 0), "bart", ("bf16", "fp16")),  # H100
        ((8, 0), "pegasus", ("bf16", "bf16")),  # A100
        ((7, 5), "bart", ("fp16", "fp16")),  # T4
        ((7, 0), "bart", ("fp16", "fp16")),  # V100
        ((7, 0), "pegasus", ("fp32", "fp32")),
        ((6, 1), "bart", ("fp32", "fp32")),  # GTX 1080
    ],
)
def test_auto_for_training_and_for_the_search_on_a_gpu(monkeypatch, capability, family, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert sizing.choose_precisions("auto", "cuda:0", family) == expected
    assert sizing.choose_precisions("bf16", "cuda:0", family) == ("bf16", "bf16")


@pytest.mark.parametrize("command_words", [["train", "--steps=2"], ["evaluate"]])
def test_a_command_searches_in_the_precision_that_auto_chose(
    command, hf_folders, pairs_folder, monkeypatch, command_words
):
    monkeypatch.setattr(sizing, "fast_precisions", lambda *_: ["bf16", "fp16", "fp32"])
    dtypes, search = set(), summarizer_module.beam_search

    def watched(model, *rest):
        dtypes.add(model.head.weight.dtype)
        return search(model, *rest)

    monkeypatch.setattr(summarizer_module, "beam_search", watched)
    flags = "--dataset", pairs_folder, "--model", hf_folders["bart"], "--device=cpu", "--max-len=5"
    first = command(*command_words, *flags)
    assert dtypes == {torch.float16}
    printed = re.findall(r"--[\w-]+=\S+", first.err)
    assert "is finished" in command(command_words[0], *printed).err


@pytest.mark.parametrize(("native", "expected"), [(True, "bf16"), (False, "fp32")])
def test_auto_on_a_cpu_never_picks_an_emulated_type(monkeypatch, recwarn, native, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    assert sizing.choose_machine(BART, Search(), {"device": "cpu"}).precision == expected
    assert (
        sizing.choose_machine(BART, Search(), {"device": "cpu", "precision": "bf16"}).precision
        == "bf16"
    )
    assert bool(recwarn) != native


def test_a_real_failure_to_allocate_is_recognized():
    with pytest.raises(RuntimeError) as failure:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(failure.value)
    assert not is_out_of_memory(RuntimeError("shapes cannot be multiplied"))


def test_a_gpu_that_torch_cannot_use(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", fail)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(UserError, match="no kernel image.* `device` cpu"):
        sizing.choose_device(None)


@pytest.fixture
def idle_card(monkeypatch):
    """Torch sees no GPU, and nvidia-smi gives this answer. None: it is not installed."""

    def install(answer, built_for="13.0"):
        def run(words, **_):
            if answer is None:
                raise FileNotFoundError(words[0])
            names = "name", "driver_version", "compute_cap"
            fields = dict(zip(names, answer.split(", "), strict=False))
            return SimpleNamespace(stdout=fields.get(words[1].partition("=")[2], answer) + "\n")

        monkeypatch.setattr(
            sizing, "subprocess", SimpleNamespace(**vars(subprocess) | {"run": run})
        )
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.version, "cuda", built_for)
        monkeypatch.setattr(torch, "__version__", "2.15.0")  # which has no cu126

    return install


@pytest.mark.parametrize(
    ("answer", "built_for", "message"),
    [
        ("Tesla T4, 550.54.15, 7.5", "13.0", rf"T4.*CUDA 13.0.* Run: {PIP}\+cu126 "),
        ("NVIDIA H100, 580.65, 9.0", None, rf"no CUDA.* Run: {PIP}\+cu130 "),
        ("Tesla V100, 580.65, 7.0", None, rf"no CUDA.* Run: {PIP}\+cu126 "),
        ("RTX 5090, 570.86, 12.0", "13.0", rf"driver to 580, then run: {PIP}\+cu130 "),
        ("Tesla V100, 470.82", "12.6", "too old.* Update it"),
        ("Tesla T4, 550.54, 7.5", "12.6", "CUDA_VISIBLE_DEVICES"),
        ("Failed to initialize NVML: Driver/library version mismatch\n", "13.0", "reinstall"),
    ],
)
def test_a_card_that_torch_does_not_see_is_explained(idle_card, answer, built_for, message):
    idle_card(answer, built_for)
    assert sizing.choose_device("cpu") == "cpu"
    with pytest.warns(UserWarning, match=message):
        assert sizing.choose_device(None) == "cpu"
    with pytest.raises(UserError, match=message):
        sizing.choose_device("cuda")


@pytest.fixture
def large_run(command, hf_folders, pairs_folder, monkeypatch):
    """The paper's recipe with bart-large, up to the moment when it would begin to train."""

    def locked(run):
        raise UserError("Here the work begins.")

    summarizer = rteafor.load(hf_folders["bart"])
    summarizer.model.config = BART
    monkeypatch.setattr(TrainingRun, "locked", locked)

    monkeypatch.setattr(rteafor, "config_of", lambda name: BART)
    monkeypatch.setattr(rteafor, "load", lambda name, **_: summarizer)
    monkeypatch.setattr(sizing, "product_rate", lambda *_, **__: 1e11)
    return lambda *more: command("--dataset", pairs_folder, "--preset", "xsum", *more, fails=True)


def test_days_on_the_cpu_beside_an_idle_card_must_be_asked_for(idle_card, large_run):
    idle_card("Tesla T4, 550.54, 7.5")
    stopped = large_run()
    assert "pip install" in stopped.err
    assert re.search(r"roughly \d+ days.* type --device cpu", stopped.message)
    assert "work begins" in large_run("--device", "cpu").message
    assert "work begins" in large_run("--steps", 100).message


def test_without_a_card_a_long_run_says_how_long_it_will_take(idle_card, large_run):
    idle_card(None)
    *_, warning, went_on = large_run().err.splitlines()
    assert re.search(r"roughly \d+ days.*--hours.*demo.*bart-base", warning) and "work" in went_on
    assert "roughly" not in large_run("--steps", 100).err


@pytest.fixture
def card(monkeypatch):
    """A card sold as so many GB, which are GiB, less what its driver and torch's context take."""

    def install(size, bf16):
        free = 0.96 * size * 2**30 - 0.3e9
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, size * 2**30))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
        monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 0)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8 if bf16 else 7, 5))
        monkeypatch.setattr(sizing, "choose_device", lambda name: "cuda:0")
        return free

    return install


@pytest.mark.parametrize("bf16", [True, False])
@pytest.mark.parametrize("size", [6, 8, 16, 24, 80])
@pytest.mark.parametrize("preset", rteafor.PRESETS)
@pytest.mark.parametrize("config", [BASE, BART, PEGASUS], ids=["base", "large", "pegasus"])
def test_what_each_card_is_given(card, recwarn, config, preset, size, bf16):
    recipe, search = rteafor.make_recipe(config, rteafor.PRESETS[preset], {})
    free, machine = card(size, bf16), sizing.choose_machine(config, search, {})

    # Worked out from the tensors' shapes, apart from the estimate. Search fits on every card.
    n, size_of = machine.decode_batch, 4 if machine.search_precision == "fp32" else 2
    position = size_of * config.decoder_layers * 2 * config.width
    cache = n * position * (search.max_source_len + search.beam_size * search.max_len)
    encoder = min(n, 32) * search.max_source_len * (position + size_of * 2 * config.ff_width)
    in_use = size_of * sizing.weights(config) + cache + encoder
    assert in_use < 0.8 * free and (n == 128 or in_use > 0.5 * free)

    if size <= 8 and config is not BASE:
        with pytest.raises(
            UserError, match=r"needs about (8|9|1\d)\.\d GB.*bart-base, which needs"
        ):
            sizing.check_gpu_memory("it", config, recipe, machine)
    else:
        sizing.check_gpu_memory("it", config, recipe, machine)
        assert machine.max_tokens >= data.cost(recipe.max_source_len, recipe.max_target_len)
        assert not recwarn


def test_the_library_and_the_command_size_alike(card, hf_folders, pairs_folder, monkeypatch):
    class Sized(Exception):
        pass

    def stop(*arguments, **keywords):
        raise Sized(*(x for x in (*arguments, *keywords.values()) if isinstance(x, Machine)))

    card(80, bf16=True)
    monkeypatch.setattr(rteafor, "Trainer", stop)
    monkeypatch.setattr(rteafor.Summarizer, "search_pools", stop)
    summarizer = rteafor.load(hf_folders["bart"])
    summarizer.model.config = replace(BART)
    monkeypatch.setattr(rteafor, "config_of", lambda name: BART)
    monkeypatch.setattr(rteafor, "load", lambda name, **_: summarizer)

    with pytest.raises(Sized) as training:
        rteafor.finetune(summarizer, [("The mill shut.", "Mill")], preset="xsum")
    assert training.value.args[0] == rteafor.read_settings({"dataset": "xsum"})[-1]
    assert training.value.args[0].max_tokens > 20_000
    with pytest.raises(Sized) as searching:
        summarizer.summarize(["The mill shut."])
    assert searching.value.args[0] == rteafor.load_to_search({})[-1]
    assert searching.value.args[0].decode_batch == 128


def test_memory_that_torch_keeps_for_later_is_free(card, monkeypatch):
    free = card(16, bf16=True)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 5e9)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 1e9)
    assert sizing.free_memory("cuda:0") == free + 4e9


@pytest.mark.parametrize("lengths", [(512, 64), (16, 128)])
def test_a_micro_batch_of_the_whole_budget_fits_the_card_and_uses_it(lengths):
    """The bytes are counted on tensors that have sizes but no values, apart from the estimate."""
    peak = memory.peak_at_budget(BASE, "bf16", *lengths)
    assert 0.4 < peak / memory.FREE < 0.95


def test_the_real_models_have_these_sizes():
    for config, millions in (BASE, 139.4), (BART, 406.3), (PEGASUS, 570.8):
        assert sizing.weights(config) == pytest.approx(millions * 1e6, rel=0.002)


def test_a_small_card_is_refused_before_any_download(card, large_run, monkeypatch):
    card(8, bf16=True)
    monkeypatch.setattr(rteafor, "read_data", None)
    assert "GB are free" in large_run().message
    card(2, bf16=True)
    assert "try --device cpu" in large_run().message


def test_a_disk_that_cannot_hold_the_run_is_refused_first(command, train_flags, monkeypatch):
    needed = sum(map(len, tiny.contents(Path(train_flags[3])).values())) * 7
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0.8 * needed))
    refused = command(*train_flags, fails=True)
    assert re.search(r"needs [\d.]+ GB", refused.message) and "training" not in refused.err
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=needed))
    command(*train_flags)


def test_on_a_gpu_the_memory_decides_how_many_documents_a_validation_searches(card, summarizer):
    recipe, search = rteafor.make_recipe(BART, rteafor.PRESETS["xsum"], {})
    free = card(80, bf16=True)
    machine = sizing.choose_machine(BART, search, {})
    nothing = TrainingData(tiny.pairs(1), [], set())
    batcher = summarizer.batcher(recipe, machine)
    documents = Validation(nothing, set(), recipe, batcher, machine).machine.decode_batch
    in_use = sizing.search_bytes(BART, "fp16", replace(search, beam_size=1), documents)
    assert documents > 500 and in_use + sizing.training_bytes(BART, "bf16", tokens=0) < 0.8 * free


@pytest.mark.parametrize(
    ("python", "typed"),
    [
        ("C:\\Python311\\python.exe", "Run: C:\\Python311\\python.exe -m pip"),
        ("C:\\My Tools\\python.exe", 'Run: "C:\\My Tools\\python.exe" -m pip'),
        ("{here}/.venv/bin/python", f"Run: {Path('.venv/bin/python')} -m pip"),
    ],
)
def test_the_remedy_is_a_command_that_windows_runs_too(monkeypatch, tmp_path, python, typed):
    (tmp_path / "My Project").mkdir()
    monkeypatch.chdir(tmp_path / "My Project")
    monkeypatch.setattr(sys, "executable", python.format(here=Path.cwd()))
    assert sizing.how_to_install().startswith(typed)
