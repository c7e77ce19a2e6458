"""The GPU against Transformers on the CPU. Where it can, a test runs on the CPU too."""

import json
import re
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import tiny
import torch
from torch.overrides import TorchFunctionMode

import experiments.cli
import rteafor
from bench import gpu, rehearsal
from rteafor import data
from rteafor.beam import Search
from rteafor.model import attend
from rteafor.support import devices

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
CUDA = pytest.param("cuda", marks=needs_cuda)
on_both = pytest.mark.parametrize("device", ["cpu", CUDA])


@contextmanager
def counted_waits(device):
    """A GPU reports each wait itself. On a CPU, the calls that would wait are counted."""
    waits = []

    class Reads(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ in ("item", "tolist", "nonzero", "__bool__", "__int__", "__float__"):
                waits.append(func)
            return func(*args, **kwargs or {})

    if device == "cpu":
        with Reads():
            yield waits
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [warning for warning in caught if "called a synchronizing" in str(warning.message)]


@on_both
def test_a_wait_is_seen(device):
    x = torch.ones(2, device=device)
    with counted_waits(device) as waits:
        assert (x + x).sum().item() == 4
    assert len(waits) == 1


def hfs_losses(folder, updates):
    """Two full passes of Transformers' model, and a textbook loop."""
    hf = tiny.transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    for name, table in hf.named_parameters():  # loading loses that PEGASUS's sinusoids are fixed
        table.requires_grad_(hf.config.model_type == "bart" or "embed_positions" not in name)
    optimizer, losses = torch.optim.AdamW(hf.parameters(), lr=1e-3, weight_decay=0), []
    schedule = tiny.transformers.get_polynomial_decay_schedule_with_warmup(optimizer, 0, 3)
    for update in updates:
        loss = 0
        for source, mask, prefix, labels, weight in update.batches:
            views = prefix, rteafor.mask_tokens(prefix, 3, 1, [0, 1])
            logits = [hf(source, mask.long(), decoder_input_ids=view).logits for view in views]
            loss += weight * rteafor.rteafor_loss(*logits, labels, alpha=0.5).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(hf.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


def steady_trainer(folder, device, precision):
    trainer = tiny.trainer(rteafor.load(folder), 12, device, precision, weight_decay=0)
    trainer.method = lambda model, batch, step: tiny.method(beta=1)(model, batch)._asdict()
    tiny.without_dropout(trainer.model)
    return trainer


# On a CPU, half precision moves a loss by up to 3e-4 of itself, and the updates by 0.026 or more.
WITHIN = {"fp32": 1e-4, "bf16": 0.005, "fp16": 0.005}


@on_both
@pytest.mark.parametrize("precision", WITHIN)
def test_training_equals_hfs_with_one_wait_per_update(hf_folder, device, precision):
    if (device, precision) == ("cuda", "bf16") and not torch.cuda.is_bf16_supported(False):
        pytest.skip("this GPU has no bf16")
    trainer = steady_trainer(hf_folder, device, precision)
    updates = tiny.updates(trainer)
    with counted_waits(device) as waits:
        losses = [trainer.train_step(update)["loss"] for update in updates]
    assert losses == pytest.approx(hfs_losses(hf_folder, updates), rel=WITHIN[precision])
    assert len(waits) == 3


@pytest.mark.parametrize("precision", WITHIN)
def test_training_that_moves_no_weight_is_far_from_hfs(hf_folder, precision):
    trainer = steady_trainer(hf_folder, "cpu", precision)
    trainer.optimizer.step = lambda: None
    updates = tiny.updates(trainer)
    losses = [trainer.train_step(update)["loss"] for update in updates]
    assert losses != pytest.approx(hfs_losses(hf_folder, updates), rel=3 * WITHIN[precision])


@on_both
def test_search_equals_hfs_with_one_wait_per_step(hf_folder, device):
    model, steps = rteafor.load(hf_folder).model, []
    source, mask = tiny.padded(tiny.hf_config(hf_folder), [12, 3, 7, 9, 2])
    search = Search(beam_size=3, min_len=5, max_len=20)
    hf = tiny.transformers.AutoModelForSeq2SeqLM.from_pretrained(hf_folder)
    expected = tiny.hf_search(hf, source, mask, search)
    moved = model.to(device), source.to(device), mask.to(device)
    model.head.register_forward_hook(lambda *_: steps.append(None))
    with counted_waits(device) as waits:
        assert tiny.best_ids(*moved, search) == expected
    assert len(waits) == len(steps) + 3  # the documents' lengths, the pools and their scores


@on_both
def test_the_search_in_the_commands_own_precision_is_close_to_hfs(hf_folder, device):
    """Rounding may choose another summary, but HF must give that one the same score."""
    summarizer = rteafor.load(hf_folder)
    hf = tiny.transformers.AutoModelForSeq2SeqLM.from_pretrained(hf_folder)
    documents = [document for document, _ in tiny.pairs(8)]
    summarizer.search = Search(64, beam_size=3, max_len=12)
    for document, pool in zip(documents, summarizer.pools(documents, device=device), strict=True):
        source = torch.tensor([data.encode(summarizer.tokenizer, document, 64)])
        nll = hf(source, labels=torch.tensor([pool[0].ids])).loss.item()
        assert -pool[0].score == pytest.approx(nll, rel=0.03)


@on_both
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_attention_with_dropout_and_padding_is_right_on_average(device, precision):
    """Real training has both, and so runs another kernel than a comparison without dropout."""
    torch.manual_seed(0)
    inputs = torch.randn(3, 1, 2, 21, 64)
    mask = (torch.arange(21) < 13)[None, None, None]

    def outputs(device, precision, p, copies):
        x = inputs.to(device, copy=True).requires_grad_()
        rows = x.expand(-1, copies, -1, -1, -1).to(devices.DTYPES[precision]).contiguous()
        with devices.autocast(devices.Machine(device, precision)):
            y = attend(*rows, mask.to(device), p).float()
        y.mean(0).sum().backward()
        return y.mean(0).cpu(), x.grad.cpu(), y.std(0, correction=0).mean().item()

    *found, spread = outputs(device, precision, 0.1, copies=1000)
    *expected, _ = outputs("cpu", "fp32", 0, copies=1)
    assert all(tiny.error(*pair) < 0.05 for pair in zip(found, expected, strict=True))
    assert spread > 0.05


@on_both
def test_training_with_every_dropout_learns_in_the_commands_own_precision(hf_folder, device):
    log = rteafor.finetune(rteafor.load(hf_folder), tiny.pairs(8), steps=30, lr=0.01, device=device)
    assert log[-1]["loss"] < 0.8 * log[0]["loss"]


@pytest.mark.parametrize("words", ["cpu", CUDA, pytest.param("cuda --compile", marks=needs_cuda)])
def test_a_run_begun_on_the_cpu_goes_on_where_it_stopped(
    command, stopped, steady_flags, words, monkeypatch
):
    compiled, compile = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **how: compiled.append(f) or compile(f, **how))
    flags = *steady_flags, "--beta", 1  # so that no device draws anything
    command(*flags, "--out", "whole")
    stopped(3, *flags, "--out", "run")
    err = command(*flags, "--out", "run", "--device", *words.split()).err
    assert "Continuing from update 3" in err
    used = json.loads(Path("run/run.json").read_bytes())["settings"]["device"]
    assert bool(compiled) == ("--compile" in words)
    assert used.startswith(words.split()[0])
    logs = [tiny.read_jsonl(Path(name, "log.jsonl")) for name in ("whole", "run")]
    whole, moved = ([line["loss"] for line in log] for log in logs)
    assert moved == pytest.approx(whole, rel=1e-4)  # without Adam's moments, they would part


@needs_cuda
@pytest.mark.parametrize("words", ["table2 --rate 0.5 --encoder-passes 2", "compare --seeds 1"])
def test_the_variants_and_the_measures(command, train_flags, words):
    flags = [*train_flags, "--device", "cuda", "--precision", "auto"]
    assert "teacher forcing" in command(*words.split(), *flags, main=experiments.cli.main).out


@pytest.mark.long
def test_the_gpu_check_runs_at_a_small_size(command):
    rows = [row.split(" | ") for row in command("--device", "cpu", main=gpu.main).out.splitlines()]
    timed = [row for row in rows if row[1:2] in (["xsum"], ["cnndm"])]
    assert len(timed) == 4 and all(float(row[4].replace(",", "")) > 0 for row in timed)


@pytest.mark.long
def test_the_rehearsal_validates_stops_and_goes_on(command):
    out = command("--device", "cpu", main=rehearsal.main).out
    updates, validations, stopped_at = map(int, re.findall(r"\d+", out)[:3])
    assert rehearsal.STOP_AFTER <= stopped_at < updates and validations > 0
