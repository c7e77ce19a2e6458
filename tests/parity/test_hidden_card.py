"""The rule in conftest.py that only test_cuda.py sees a card, tried on a pretended one."""

import os
import shutil

import pytest
import tiny

CARD = """
import torch
torch.cuda.is_available = lambda: True
"""
ORDINARY = """
import os, subprocess, sys, pytest, torch
from rteafor.support import sizing

@pytest.fixture(scope="session")
def device():
    return sizing.choose_device(None)

def test_it(device):
    assert device == "cpu" and sizing.idle_card() is None
    child = "import os; assert os.environ['CUDA_VISIBLE_DEVICES'] == ''"
    subprocess.run([sys.executable, "-c", child], check=True)
    os.environ["HAS_BEEN_HIDDEN"] = "1"
"""
OF_THE_CARD = """
import os, torch

def test_it():
    assert torch.cuda.is_available() and os.environ["CUDA_VISIBLE_DEVICES"] == "0"
    assert "HAS_BEEN_HIDDEN" not in os.environ
"""


@pytest.mark.skipif(os.name == "nt", reason="the pretended driver is a shell script")
def test_only_the_tests_of_the_card_see_it(script, tmp_path):
    shutil.copy(tiny.ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "card.py").write_text(CARD)
    (tmp_path / "test_before.py").write_text(ORDINARY)
    (tmp_path / "test_cuda.py").write_text(OF_THE_CARD)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 580.65\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    process = script("-m", "pytest", "-p", "card", PATH=path, CUDA_VISIBLE_DEVICES="0")
    out, err = process.communicate()
    assert process.returncode == 0 and "2 passed" in out, out + err
