"""Several processes under torchrun, with gloo on loopback."""

import shutil
import signal
import socket
import sys
import weakref
from itertools import product
from pathlib import Path

import faulty
import pytest
import tiny
import torch

import rteafor
from rteafor.support import devices

pytestmark = pytest.mark.long
# With beta 1 no mask depends on the cut. The variant calls the encoder and the decoder twice.
METHODS = [{"beta": 1}, {"beta": 1, "augment": "model", "encoder_passes": 2}]


def gradients(folder, settings):
    """Each update's unclipped gradient. The last row of the epoch leaves one process idle."""
    summarizer, seen = rteafor.load(folder), []
    method = tiny.variant_method(summarizer, settings)
    where = {"rank": devices.RANK, "world_size": devices.WORLD_SIZE}
    trainer = tiny.trainer(summarizer, rows=15, method=method, batch_size=7, **where)
    trainer.optimizer = torch.optim.SGD(tiny.without_dropout(trainer.model).parameters())

    def record(parameters, max_norm):
        seen.append(tiny.flat_gradient(trainer.model))
        return seen[-1].norm()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.utils, "clip_grad_norm_", record)
        losses = [figures["loss"] for figures, _ in trainer.fit()]
    shares = [sum(batch.weight for batch in update.batches) for update in tiny.updates(trainer)]
    return seen, losses, shares


@pytest.fixture
def torchrun(script):
    def run(*words):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        place = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
        process = script("-m", "torch.distributed.run", *place, *words)
        out, err = process.communicate(timeout=240)  # the workers hold the pipes until they end
        return process.returncode, out, err

    return run


def test_two_processes_give_the_gradient_of_one_and_end(torchrun, hf_folders, tmp_path):
    code, _, err = torchrun(__file__, hf_folders["bart"])
    assert code == 0, err
    for rank, (number, settings) in product(range(2), enumerate(METHODS)):
        expected, losses, _ = gradients(str(hf_folders["bart"]), settings)
        found, their_losses, shares = torch.load(tmp_path / f"{rank}.pt")[number]
        assert all(tiny.error(*pair) < 1e-5 for pair in zip(found, expected, strict=True))
        assert all(abs(share - 0.5) > 0.005 for share in shares)  # the token counts differ
        assert their_losses == pytest.approx(losses, rel=1e-5)
    assert 0 in shares


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="this system has no SIGKILL")
def test_however_torchrun_ends_its_workers_save_and_end(command, torchrun, train_flags):
    flags = [*train_flags, "--batch-size", 3]  # an epoch ends with one row
    code, out, err = torchrun(tiny.ROOT / "rteafor.py", *flags, "--out", "whole")
    assert code == 0 and out.count("ROUGE-1") == 1, err
    for name, step in ("SIGTERM", 2), ("SIGKILL", 4):
        code, _, err = torchrun(faulty.__file__, f"parent-{name}", "update", 2, *flags, "--out=run")
        assert code != 0 and f"Saved at update {step}" in err, err
    shutil.copytree("run", "alone")

    code, _, err = torchrun(tiny.ROOT / "rteafor.py", *flags, "--out", "run")
    assert code == 0 and "Continuing from update 4" in err, err
    whole, resumed = (tiny.contents(Path(name)) | {"run.json": b""} for name in ("whole", "run"))
    assert resumed == whole
    assert "Continuing from update 4" in command(*flags, "--out", "alone").err
    assert [line["step"] for line in tiny.read_jsonl(Path("alone/log.jsonl"))] == [1, 2, 3, 4, 5, 6]


if __name__ == "__main__":
    with devices.joined("cpu"):
        group = weakref.ref(torch.distributed.group.WORLD)
        torch.save([gradients(sys.argv[1], x) for x in METHODS], f"{devices.RANK}.pt")
    assert group() is None, "the group's threads live on, and can abort this process as it ends"
