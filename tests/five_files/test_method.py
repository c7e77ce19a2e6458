"""Eqs. 2-5, and the loop around them."""

from copy import deepcopy
from functools import partial

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import rteafor
from rteafor import mask_tokens, rteafor_loss
from rteafor.support.devices import DTYPES

seeds = st.integers(0, 2**32 - 1)


def random_views(seed, scale=1.0):
    torch.manual_seed(seed)
    clean, masked = (scale * torch.randn(2, 3, 5, 7)).unbind()
    return clean.requires_grad_(), masked.requires_grad_(), torch.randint(7, (3, 5))


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(("smoothing", "loss"), [(0.0, 0.4168), (0.1, 0.4718)])
def test_a_case_worked_by_hand(rows, smoothing, loss):
    p, q = torch.tensor([[0.5, 0.5], [0.9, 0.1]]).log()[:, None, None].repeat(1, rows, 1, 1)
    out = rteafor_loss(p, q, torch.zeros(rows, 1).long(), alpha=0.04, label_smoothing=smoothing)
    assert out.loss.item() == pytest.approx(loss, abs=5e-5)
    assert out.kl.item() == pytest.approx(0.4394, abs=5e-5)
    assert out.nll.item() == pytest.approx(0.3993 if smoothing == 0 else 0.4542, abs=5e-5)


@pytest.mark.parametrize(("gap", "dtype"), [(20, torch.float16), (120, torch.float32)])
def test_views_that_disagree_completely_have_finite_gradients(gap, dtype):
    logits = torch.tensor([[[[0, -gap]]], [[[-gap, 0]]]], dtype=dtype, requires_grad=True)
    out = rteafor_loss(*logits, torch.tensor([[0]]))
    out.loss.backward()
    assert out.kl.item() == pytest.approx(gap)
    assert logits.grad.isfinite().all()


@given(seeds, st.sampled_from([1e-6, 1e-3, 1.0, 50.0]))
def test_the_kl_is_symmetric_never_negative_and_zero_for_equal_views(seed, scale):
    clean, masked, labels = random_views(seed, scale)
    assert rteafor_loss(clean, masked, labels).kl == rteafor_loss(masked, clean, labels).kl >= 0
    assert rteafor_loss(clean, clean, labels).kl == 0


def test_logits_in_bfloat16_are_not_rounded_again():
    *views, labels = random_views(0)
    rounded = [view.bfloat16() for view in views]
    assert rteafor_loss(*rounded, labels) == rteafor_loss(*(x.float() for x in rounded), labels)


def test_the_kl_reaches_both_views_and_nothing_is_edited():
    inputs = random_views(0)
    before = [x.detach().clone() for x in inputs]
    rteafor_loss(*inputs).kl.backward()
    assert all(view.grad.abs().sum() > 0.01 for view in inputs[:2])
    assert all(map(torch.equal, inputs, before))


@given(seeds, st.integers(1, 4))
def test_padding_changes_neither_loss_nor_gradients(seed, columns):
    clean, masked, labels = random_views(seed)
    expected = rteafor_loss(clean, masked, labels)
    wider = [torch.cat([x, torch.randn(3, columns, 7)], dim=1) for x in (clean, masked)]
    out = rteafor_loss(*wider, torch.cat([labels, torch.full((3, columns), -100)], dim=1))
    torch.testing.assert_close(out, expected)
    gradients = partial(torch.autograd.grad, inputs=[clean, masked])
    torch.testing.assert_close(gradients(out.loss), gradients(expected.loss))


def test_labels_that_are_all_padding_cost_nothing():
    clean, masked, labels = random_views(0)
    assert rteafor_loss(clean, masked, torch.full_like(labels, -100)).loss == 0


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p, q, labels: (p, q, labels[:1]), r"\(1, 5\)"),
        (lambda p, q, labels: (p, q, labels[:, :1]), r"\(3, 1\)"),
        (lambda p, q, labels: (p, q[:1], labels), r"\(1, 5, 7\)"),
        (lambda p, q, labels: (p, q, labels.index_fill(1, torch.tensor(4), -1)), "with -100"),
        (lambda p, q, labels: (p, q, labels + 7), "outside the vocabulary"),
        (lambda p, q, labels: (p.index_fill(2, torch.tensor(6), -torch.inf), q, labels), "-inf"),
        (lambda p, q, labels: (p, q.index_fill(2, torch.tensor(6), -torch.inf), labels), "-inf"),
    ],
)
def test_other_peoples_tensors_never_give_a_wrong_loss(spoil, message):
    with pytest.raises(ValueError, match=message):
        rteafor_loss(*spoil(*random_views(0)), alpha=0, label_smoothing=0)


@pytest.mark.parametrize("beta", [0.0, 0.1, 0.4, 1.0])
def test_tokens_are_masked_at_rate_beta_with_any_id(beta):
    torch.manual_seed(0)
    masked = mask_tokens(torch.full((400, 251), 7), mask_id=32099, beta=beta)
    assert set(masked.unique().tolist()) <= {7, 32099}
    assert (masked[:, 1:] == 32099).float().mean().item() == pytest.approx(beta, abs=0.005)


def test_the_start_token_bos_and_padding_are_never_masked():
    tokens = torch.tensor([[2, 0, 7, 8, 1, 1], [2, 0, 7, 8, 9, 10]])
    masked = mask_tokens(tokens, mask_id=99, beta=1.0, keep=[0, 1])
    assert masked.tolist() == [[2, 0, 99, 99, 1, 1], [2, 0, 99, 99, 99, 99]]
    assert 99 not in tokens


def test_the_paired_method_passes_on_each_of_its_settings():
    logits, seen = torch.randn(1, 2, 5, 9, generator=torch.Generator().manual_seed(0)), []
    prefix, labels = torch.tensor([[2, 0, 7, 8, 1]]), torch.tensor([[-100, 7, 8, 2, -100]])
    batch = tiny.data.Batch(None, None, prefix, labels, 1.0)
    settings = {"mask_id": 3, "keep": [0, 1], "alpha": 0.7, "beta": 1, "label_smoothing": 0.3}
    out = rteafor.paired_forward(lambda *x: seen.append(x[2]) or logits, batch, **settings)
    assert seen[0].tolist() == [[[2, 0, 7, 8, 1], [2, 0, 3, 3, 1]]]
    assert out == rteafor_loss(*logits.unbind(1), labels, alpha=0.7, label_smoothing=0.3)


def gradient(model, method, batches):
    model.zero_grad()
    loss = sum(method(model, batch).loss * batch.weight for batch in batches)
    loss.backward()
    return loss.item(), tiny.flat_gradient(model)


def test_without_masks_or_dropout_it_is_teacher_forcing(hf_folder):
    summarizer = rteafor.load(hf_folder)
    batches = tiny.micro_batches(summarizer, rows=5, max_tokens=10_000)
    loss, ours = gradient(summarizer.model, tiny.method(beta=0), batches)
    plain = partial(rteafor.teacher_forcing, label_smoothing=0.1)
    expected_loss, expected = gradient(summarizer.model, plain, batches)
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    assert tiny.error(ours, expected) < 1e-5


@pytest.mark.parametrize("max_tokens", [1, 200, 400])
def test_any_cut_into_micro_batches_gives_the_gradient_of_the_whole(hf_folder, max_tokens):
    summarizer = rteafor.load(hf_folder)
    whole, parts = (tiny.micro_batches(summarizer, 9, size) for size in (10_000, max_tokens))
    assert len(whole) == 1 < len(parts)
    method = tiny.method(beta=1)  # so that the masks do not depend on the cut
    loss, ours = gradient(summarizer.model, method, parts)
    expected_loss, expected = gradient(summarizer.model, method, whole)
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    assert tiny.error(ours, expected) < 1e-5


def test_the_loop_equals_a_textbook_one(hf_folder):
    """Which has no micro-batches, no fused optimizer and no scaler."""
    summarizer = rteafor.load(hf_folder)
    model = tiny.without_dropout(summarizer.model)
    plain, method = deepcopy(model), tiny.method(beta=1)
    trainer = tiny.trainer(summarizer, weight_decay=0.5)
    trainer.method = lambda model, batch, step: method(model, batch)._asdict()
    whole = tiny.trainer(deepcopy(summarizer), max_tokens=10_000)
    figures = [figures for figures, _ in trainer.fit()]

    exempt = [p for name, p in plain.named_parameters() if "norm" in name or "bias" in name]
    decayed = [p for p in plain.parameters() if not any(p is other for other in exempt)]
    groups = [{"params": decayed, "weight_decay": 0.5}, {"params": exempt, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=1e-3)
    schedule = tiny.transformers.get_polynomial_decay_schedule_with_warmup(optimizer, 0, 3)
    for update, ours in zip(tiny.updates(whole), figures, strict=True):
        loss = method(plain, *update.batches).loss
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0).item()
        optimizer.step()
        schedule.step()
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((loss.item(), norm), rel=1e-5)
    assert tiny.error(model.head.weight, plain.head.weight) < 1e-4


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_changes_the_products_and_not_the_gradients_size(hf_folder, precision):
    seen = set()

    def norm(precision):
        trainer = tiny.trainer(rteafor.load(hf_folder), precision=precision)
        model, is_scaled = tiny.without_dropout(trainer.model), precision == "fp16"
        model.head.register_forward_hook(lambda m, _, out: seen.add((m.training, out.dtype)))
        trainer.scaler = torch.amp.GradScaler("cpu", 64, growth_interval=1, enabled=is_scaled)
        figures, _ = next(trainer.fit())
        assert trainer.scaler.get_scale() == (128 if is_scaled else 1)
        return figures["grad_norm"]

    assert norm(precision) == pytest.approx(norm("fp32"), rel=0.05)
    assert seen == {(True, DTYPES[precision]), (True, torch.float32)}


@pytest.mark.parametrize("method", rteafor.METHODS)
def test_in_mixed_precision_every_weight_gets_a_gradient(hf_folder, method):
    """Autocast caches its casts, and one from a pass without gradients must not be used again."""
    trainer = tiny.trainer(rteafor.load(hf_folder), precision="bf16", method=method)
    with rteafor.devices.autocast(trainer.machine):
        loss = trainer.method(trainer.model, tiny.updates(trainer)[0].batches[0], 1)["loss"]
    loss.backward()
    assert all(x.grad is not None for x in trainer.model.parameters() if x.requires_grad)
