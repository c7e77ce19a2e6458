"""The model's parts, and each fast path against the plain one."""

import pytest
import tiny
import torch
import torch.nn.functional as F

import rteafor
from rteafor import model as model_file
from rteafor.beam import KVCache
from rteafor.model import attend, dropout, sinusoids
from rteafor.support.devices import DTYPES, Machine
from rteafor.support.search_copy import for_search


def test_sinusoids():
    assert sinusoids(2, 4)[1].tolist() == pytest.approx([0.8415, 0.0100, 0.5403, 0.99995], abs=5e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("p", [0.01, 0.1, 0.3, 0.9])
def test_dropout_keeps_its_rate_and_its_mean(p, dtype):
    torch.manual_seed(0)
    x = (torch.rand(1001, 2001) + 1).to(dtype)
    y = dropout(x, p)
    assert y.dtype == dtype
    dropped = y == 0
    assert dropped.float().mean().item() == pytest.approx(p, abs=1e-3)
    assert (dropped[:, 1:] & dropped[:, :-1]).float().mean().item() == pytest.approx(p**2, abs=1e-3)
    scale = y[~dropped].double().mean() / x[~dropped].double().mean()
    assert scale.item() == pytest.approx(1 / (1 - p), rel=5e-4)


def test_dropout_follows_torchs_seed_and_passes_its_mask_to_the_gradient():
    x = torch.ones(7, 11, requires_grad=True)
    torch.manual_seed(0)
    first, second = dropout(x, 0.5), dropout(x, 0.5)
    torch.manual_seed(0)
    assert torch.equal(dropout(x, 0.5), first) and not torch.equal(first, second)
    first.sum().backward()
    assert torch.equal(x.grad, first)


def test_attention_written_out_equals_torchs(monkeypatch):
    monkeypatch.setattr(model_file, "dropout", lambda x, p: x)
    torch.manual_seed(0)
    inputs = torch.randn(3, 2, 4, 6, 8, requires_grad=True)
    queries, keys, values = inputs
    mask = (torch.arange(6) < torch.tensor([[6], [2]]))[:, None, None]
    ours = attend(queries, keys, values, mask, p=0.1)
    expected = F.scaled_dot_product_attention(queries, keys, values, mask)
    torch.testing.assert_close(ours, expected)
    gradients = [torch.autograd.grad(y.square().sum(), inputs)[0] for y in (ours, expected)]
    assert tiny.error(*gradients) < 1e-5


@pytest.mark.parametrize("mask", [torch.ones(6, 6).tril() > 0, torch.arange(6)[None] < 4])
def test_in_bfloat16_attention_and_its_gradient_are_torchs(mask):
    inputs = torch.randn(3, 2, 4, 6, 8, generator=torch.Generator().manual_seed(0)).requires_grad_()
    queries, keys, values = inputs.bfloat16()
    ours = attend(queries, keys, values, mask, p=0).float()
    expected = F.scaled_dot_product_attention(*inputs, mask)
    gradients = [torch.autograd.grad(y.square().sum(), inputs)[0] for y in (ours, expected)]
    assert tiny.error(ours, expected) < 0.02 and tiny.error(*gradients) < 0.03


@pytest.mark.parametrize("site", ["dropout", "attention_dropout", "activation_dropout"])
def test_each_dropout_rate_acts_in_training_only(hf_folder, site):
    model = tiny.without_dropout(rteafor.load(hf_folder).model)
    source, mask = tiny.padded(tiny.hf_config(hf_folder), [9, 4])
    plain = model.train()(source, mask, source[:, None])
    setattr(model.config, site, 0.2)
    assert tiny.error(model.train()(source, mask, source[:, None]), plain) > 0.01
    assert torch.equal(model.eval()(source, mask, source[:, None]), plain)


@torch.no_grad()
def test_rows_that_share_a_document_equal_rows_run_alone(hf_folder):
    model = rteafor.load(hf_folder).model
    source, mask = tiny.padded(tiny.hf_config(hf_folder), [9, 4, 7])
    torch.manual_seed(0)
    prefixes = torch.randint(4, 200, (3, 2, 5))
    together = model(source, mask, prefixes)
    for b, length in enumerate([9, 4, 7]):
        for g in range(2):
            alone = model(
                source[None, b, :length], mask[None, b, :length], prefixes[None, None, b, g]
            )
            assert tiny.error(together[b, g], alone[0, 0]) < 1e-5


@torch.no_grad()
def test_the_search_agrees_with_training_while_beams_swap_and_documents_leave(hf_folder):
    """docs/change-the-method.md offers this as a check of any edit of model.py."""
    model = rteafor.load(hf_folder).model
    torch.manual_seed(0)
    for weight in model.parameters():  # an added one may begin as zeros, and so hide a fault
        weight += 0.05 * torch.randn_like(weight)
    source, mask = tiny.padded(tiny.hf_config(hf_folder), [9, 60, 7, 12, 2, 5, 30, 4, 8, 3, 6])
    cache = KVCache(model, source, mask, K=3, max_len=8)
    tokens = torch.randint(4, 200, (11, 3, 1))
    for step in range(7):
        expected = model(source, mask, tokens)[:, :, -1]
        assert tiny.error(cache.next_logits(tokens[..., -1]), expected) < 1e-5
        parents = torch.randint(3, (len(tokens), 3))
        cache.reorder(parents)
        words = torch.randint(4, 200, (len(tokens), 3, 1))
        tokens = torch.cat([tokens.take_along_dim(parents[..., None], dim=1), words], dim=-1)
        if step in (2, 4):
            slots = cache.keep_documents([slot not in (0, 2) for slot in range(len(tokens))])
            source, mask, tokens = source[slots], mask[slots], tokens[slots]
    assert len(tokens) == 7


@torch.no_grad()
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.05)])
def test_a_model_made_ready_for_search_predicts_the_same(hf_folder, precision, tolerance):
    model = rteafor.load(hf_folder).model
    source, mask = tiny.padded(tiny.hf_config(hf_folder), [9, 4])
    expected = model(source, mask, source[:, None, :1])[:, :, 0]
    original, model = model.train(), for_search(model, Machine("cpu", search_precision=precision))
    assert model.head.weight.dtype == DTYPES[precision]
    assert original.training and original.head.weight.dtype == torch.float32
    assert (
        tiny.error(KVCache(model, source, mask, 1, 4).next_logits(source[:, :1]), expected)
        < tolerance
    )


@torch.no_grad()
def test_a_wide_model_is_packed_in_float32_and_predicts_the_same():
    model = rteafor.untrained(tiny.pairs(4), width=512, depth=1).model
    packed, ids = for_search(model, Machine("cpu", "fp32")), torch.arange(100, 112).view(2, 6)
    assert "forward" in vars(packed.head) or not torch.backends.mkldnn.is_available()
    for rows in ids, ids.repeat(30, 1):
        assert tiny.error(*(x(rows, rows > 0, rows[:, None]) for x in (packed, model))) < 1e-5
