"""Training's linear layers through oneDNN, against torch's own."""

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import rteafor
from rteafor.beam import Search
from rteafor.support import cpu, sizing

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")

LAYOUTS = [
    lambda x: x,
    lambda x: x[0, 0],
    lambda x: x[:, 0],
    lambda x: x[:, :0],
    lambda x: x.transpose(0, 1),
    lambda x: x.mT.contiguous().mT,
    lambda x: x[:1, 0].expand(3, -1),
    lambda x: x.repeat(1, 1, 2)[..., ::2],
    lambda x: x.double(),
]
sizes = st.integers(1, 40)


@pytest.mark.parametrize("layout", LAYOUTS)
@given(rows=sizes, inputs=sizes, outputs=sizes, has_bias=st.booleans())
def test_a_layer_and_its_first_two_derivatives_are_torchs(layout, rows, inputs, outputs, has_bias):
    def results():
        torch.manual_seed(0)
        x = layout(torch.randn(2, rows, inputs, requires_grad=True))
        layer = torch.nn.Linear(inputs, outputs, has_bias, dtype=x.dtype)
        y = layer(x).mul_(2)
        leaves = [x, *layer.parameters()]
        plain = torch.autograd.grad(y.sum(), leaves, retain_graph=True)
        first = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
        second = torch.autograd.grad(first[0].sum(), leaves, materialize_grads=True)
        return y, plain, first, second

    with cpu.LinearInOneDNN():
        found = results()
    torch.testing.assert_close(found, results(), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("mkl_is_slow", "width", "chosen", "expected"),
    [
        (True, 512, {}, True),
        (False, 512, {}, False),
        (True, 160, {}, False),
        (True, 512, {"precision": "bf16"}, False),
        (True, 512, {"compile": True}, False),
    ],
)
def test_it_is_chosen_only_where_it_is_faster(monkeypatch, mkl_is_slow, width, chosen, expected):
    monkeypatch.setattr(cpu, "MKL_IS_SLOW", mkl_is_slow)
    config = rteafor.untrained(tiny.pairs(4), width=width, depth=1).model.config
    chosen = {"device": "cpu", "precision": "fp32"} | chosen
    assert sizing.choose_machine(config, Search(), chosen).onednn is expected


def test_training_repeats_bit_for_bit_and_has_the_usual_losses(monkeypatch):
    calls, linear = [], cpu.onednn_linear
    monkeypatch.setattr(cpu, "onednn_linear", lambda *x: calls.append(None) or linear(*x))

    def losses(onednn):
        monkeypatch.setattr(cpu, "trains_faster_in_onednn", lambda *_: onednn)
        summarizer = rteafor.untrained(tiny.pairs(8), width=64, depth=1)
        log = rteafor.finetune(summarizer, tiny.pairs(8), steps=4, device="cpu", precision="fp32")
        return [line["loss"] for line in log]

    usual = losses(False)
    assert not calls
    assert losses(True) == losses(True) == pytest.approx(usual, rel=1e-5)
    assert calls


@pytest.mark.parametrize("mkl_is_slow", [False, True])
def test_a_matrix_times_a_vector_is_the_same_in_both_libraries(monkeypatch, mkl_is_slow):
    monkeypatch.setattr(cpu, "MKL_IS_SLOW", mkl_is_slow)
    matrix, vector = torch.arange(6.0).view(2, 3), torch.tensor([1.0, 10, 100])
    assert cpu.matrix_times_vector(matrix, vector).tolist() == [210, 543]
