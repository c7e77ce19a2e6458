"""Products through oneDNN, against torch's own."""

import pytest
import torch

from rteafor.support import cpu

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")


@pytest.mark.parametrize("mkl_is_slow", [False, True])
def test_a_matrix_times_a_vector_is_the_same_in_both_libraries(monkeypatch, mkl_is_slow):
    monkeypatch.setattr(cpu, "MKL_IS_SLOW", mkl_is_slow)
    matrix, vector = torch.arange(6.0).view(2, 3), torch.tensor([1.0, 10, 100])
    assert cpu.matrix_times_vector(matrix, vector).tolist() == [210, 543]
