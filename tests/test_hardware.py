"""The choice of precision and of sizes, for devices that need not be present."""

import pytest
import torch

from app import hardware
from app.console import UserError, is_out_of_memory


@pytest.mark.parametrize(
    ("capability", "family", "expected"),
    [
        ((9, 0), "bart", "bf16"),  # H100
        ((8, 0), "pegasus", "bf16"),  # A100
        ((7, 5), "bart", "fp16"),  # T4
        ((7, 0), "bart", "fp16"),  # V100
        ((7, 0), "pegasus", "fp32"),
        ((6, 1), "bart", "fp32"),  # GTX 1080
    ],
)
def test_auto_on_a_gpu(monkeypatch, capability, family, expected):
    def claims_bf16(including_emulation=True):
        return including_emulation or capability >= (8, 0)

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", claims_bf16)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert hardware.choose_precision("auto", torch.device("cuda"), family) == expected


@pytest.mark.parametrize(("native", "expected"), [(True, "bf16"), (False, "fp32")])
def test_auto_on_a_cpu_never_picks_an_emulated_type(monkeypatch, capsys, native, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    assert hardware.choose_precision("auto", torch.device("cpu"), "bart") == expected
    assert hardware.choose_precision("bf16", torch.device("cpu"), "bart") == "bf16"
    assert ("Warning" in capsys.readouterr().err) != native


def test_a_real_failure_to_allocate_is_recognized():
    with pytest.raises(RuntimeError) as failure:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(failure.value)
    assert not is_out_of_memory(RuntimeError("shapes cannot be multiplied"))


def test_a_gpu_that_torch_cannot_use(monkeypatch):
    def fail(device):
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", fail)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # the driver is too old
    assert hardware.choose_device("").type != "cuda"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(UserError, match="no kernel image.* --device cpu"):
        hardware.choose_device("")
