"""The GPU against the CPU. Without a GPU, these skip."""

import warnings
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path

import faulty
import pytest
import tiny
import torch

import experiments.cli
import rteafor
from app import models
from beam import Search, beam_search

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def three_updates(summarizer, device, dtype=torch.float32):
    model = tiny.without_dropout(deepcopy(summarizer.model)).to(device)
    updates = tiny.batcher(summarizer, 200).updates(tiny.pairs(12), 4, 0, range(1, 4))
    optimizer = rteafor.make_optimizer(model, 0.01)
    return lambda: tiny.train(model, tiny.method(beta=1), updates, optimizer, dtype)


@contextmanager
def counted_waits():
    waits = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [warning for warning in caught if "called a synchronizing" in str(warning.message)]


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03), (torch.float16, 0.03)]
)
def test_training_equals_the_cpus_with_one_wait_per_update(hf_folder, dtype, tolerance):
    if dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bf16")
    summarizer = models.load(str(hf_folder))
    on_cpu, on_gpu = three_updates(summarizer, "cpu"), three_updates(summarizer, "cuda", dtype)
    with counted_waits() as waits:
        losses = [figures["loss"] for figures in on_gpu()]
    assert losses == pytest.approx([figures["loss"] for figures in on_cpu()], rel=tolerance)
    assert len(waits) <= 3


def test_search_equals_the_cpus_with_one_wait_per_step(hf_folder):
    model = models.load(str(hf_folder)).model
    source, mask = tiny.padded(tiny.hf_config(hf_folder), [12, 3, 7, 9, 2])
    search = Search(beam_size=3, min_len=5, max_len=20)
    expected = beam_search(model, source, mask, search)
    on_gpu = model.cuda(), source.cuda(), mask.cuda()
    with counted_waits() as waits:
        assert beam_search(*on_gpu, search) == expected
    assert len(waits) <= 19 + 2  # the steps, the documents' lengths and the result


@pytest.mark.parametrize("more", [[], ["--compile"]])
def test_a_run_moves_from_the_cpu_to_the_gpu(command, train_flags, more):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        faulty.plant("update", 4, interrupt, patch.setattr)
        command(*train_flags, "--out", "run", fails=True)
    command(*train_flags, "--out", "run", "--device", "cuda", "--precision", "auto", *more)
    assert len(tiny.read_jsonl(Path("run/log.jsonl"))) == 6


@pytest.mark.parametrize("words", ["table2 --rate 0.5 --encoder-passes 2", "figure4"])
def test_the_variants_and_the_exposure_figures(command, train_flags, words):
    flags = [*train_flags, "--device", "cuda", "--precision", "auto"]
    assert "teacher forcing" in command(*words.split(), *flags, main=experiments.cli.main).out
