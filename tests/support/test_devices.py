"""What can be shown of GPUs, Macs and Windows on a machine that is none of them."""

from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import rteafor
from bench.workload import RANDOM
from rteafor import UserError
from rteafor.beam import Search
from rteafor.support import devices, search_copy, sizing
from rteafor.support.messages import is_out_of_memory

META = torch.device("meta")
BART = RANDOM["random-bart-large"]


class OneDevice(TorchDispatchMode):
    """As on a GPU, an operation may not mix devices. By itself, meta lets some of them pass."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.ndim]
        if len({x.device for x in tensors}) > 1:
            raise RuntimeError(f"{function} was given tensors of two devices")
        return function(*args, **kwargs or {})


@pytest.fixture
def on_meta(monkeypatch):
    """The meta device has shapes and no values, so what is read back from it is made up."""
    tolist, fused = torch.Tensor.tolist, torch.nn.functional.scaled_dot_product_attention

    def as_on_a_mac(*arguments):
        if arguments[4] and not torch.is_grad_enabled():
            raise NotImplementedError("scaled_dot_product_attention for MPS has no dropout")
        return fused(*arguments)

    def made_up(x):
        if x.is_meta and x.dtype == torch.bool:  # the first document is done at each step
            return [False] + [True] * (len(x) - 1)
        return tolist(torch.full(x.shape, 5, dtype=x.dtype) if x.is_meta else x)

    monkeypatch.setattr(torch.Tensor, "tolist", made_up)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", as_on_a_mac)
    monkeypatch.setattr(devices, "autocast", lambda *_: torch.enable_grad())  # meta has none
    return OneDevice()


@pytest.mark.parametrize(
    "flags",
    [
        {"method": "scheduled-sampling"},
        {"augment": "random", "rate": 0.5, "first_rate": 0.5},
        {"augment": "model", "encoder_passes": 2},
    ],
    ids=str,
)
def test_training_makes_every_tensor_on_the_models_device(hf_folder, on_meta, flags):
    summarizer = rteafor.load(hf_folder)
    trainer = tiny.trainer(
        summarizer, rows=2, steps=1, method=tiny.variant_method(summarizer, flags)
    )
    trainer.machine = replace(trainer.machine, device="meta")
    trainer.optimizer = torch.optim.SGD(trainer.model.to(META).parameters())
    updates = tiny.updates(trainer)
    with on_meta:
        assert [trainer.train_step(update)["loss"] for update in updates] == [5]


def test_the_search_makes_every_tensor_on_the_models_device(hf_folder, on_meta):
    model = search_copy.for_search(rteafor.load(hf_folder).model, devices.Machine("meta", "fp32"))
    source, mask = (x.to(META) for x in tiny.padded(tiny.hf_config(hf_folder), [5] * 6))
    search = Search(beam_size=3, min_len=3, max_len=6, forced_bos=0, forced_eos=2)
    with on_meta:
        assert tiny.best_ids(model, source, mask, search) == [[5] * 5] * 6


def test_a_macs_cache_is_emptied_now_and_then(monkeypatch):
    emptied = []
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: emptied.append(None))
    monkeypatch.setattr(torch.mps, "clear_graph_cache", lambda: None, raising=False)
    monkeypatch.setattr(devices, "released_at", -torch.inf)
    for _ in range(3):
        devices.release_memory("mps")
    assert len(emptied) == 1


@pytest.mark.parametrize("gigabytes", [5.7, 22.9])  # what Macs of 8 and 32 GB offer
def test_a_macs_memory_is_checked(monkeypatch, gigabytes):
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: gigabytes * 1e9)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    recipe, machine = (
        rteafor.Recipe(max_source_len=512),
        sizing.choose_machine(BART, Search(), {"device": "mps"}),
    )
    if gigabytes < 8:
        with pytest.raises(UserError, match="5.7 GB are free.*bart-base"):
            sizing.check_gpu_memory("it", BART, recipe, machine)
    else:
        sizing.check_gpu_memory("it", BART, recipe, machine)
        assert machine.max_tokens == 1024


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="only Linux lists what is mapped")
def test_a_loaded_models_file_is_not_mapped(hf_folder, tmp_path):
    """Windows could not then replace it."""
    rteafor.load(hf_folder).save(tmp_path)
    for folder in hf_folder, tmp_path:
        before = Path("/proc/self/maps").read_text().count(str(folder))
        summarizer = rteafor.load(folder)
        assert Path("/proc/self/maps").read_text().count(str(folder)) <= before and summarizer


def test_cublas_has_its_own_words_for_no_memory():
    words = "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"
    assert is_out_of_memory(RuntimeError(words))


def test_a_macs_random_numbers_are_not_taken_for_cudas(hf_folders, monkeypatch):
    """Before torch 2.13, fork_rng takes its devices for CUDA's unless it is told otherwise."""
    restored, fork = [], torch.random.fork_rng
    old = lambda devices, device_type="cuda": fork(devices, device_type=device_type)  # noqa: E731
    monkeypatch.setattr(torch.random, "fork_rng", old)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda device: "state")
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state, device: restored.append(state))
    with monkeypatch.context() as patch:
        patch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
        with devices.own_random_numbers():
            pass
    assert restored == ["state"]
