"""Equality with Hugging Face, in float32, on tiny random models with padded batches."""

import random
from dataclasses import replace
from functools import partial

import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers

import rteafor
from rteafor import model as model_file
from rteafor.beam import Search
from rteafor.convert_weights import config_from_hf, hf_name, weights_from_hf
from rteafor.data import Batch

TOLERANCE = 1e-5


@pytest.fixture(params=tiny.FAMILIES)
def twins(request):
    hf = tiny.hf_model(request.param)
    return converted(hf), hf


def converted(hf):
    model = model_file.Transformer(config_from_hf(hf.config.to_dict()))
    model.load_state_dict(weights_from_hf(hf.state_dict(), model))
    return model.eval()


def batch_for(hf):
    source, mask = tiny.padded(hf.config, [11, 4, 8])
    labels, _ = tiny.padded(hf.config, [5, 9, 2], seed=1, value=-100)
    return Batch(source, mask, hf.prepare_decoder_input_ids_from_labels(labels), labels, 1.0)


def hf_logits(hf, batch, prefix):
    return hf(batch.source, batch.source_mask.long(), decoder_input_ids=prefix).logits


def logits_error(ours, hf):
    batch = batch_for(hf)
    logits = ours(batch.source, batch.source_mask, batch.prefix[:, None])[:, 0]
    return tiny.error(logits, hf_logits(hf, batch, batch.prefix))


def assert_equal_gradients(ours, hf):
    theirs = dict(hf.model.named_parameters())
    trained = {name: p for name, p in ours.named_parameters() if p.requires_grad}
    assert len(trained) == sum(p.requires_grad for p in theirs.values())
    for name, parameter in trained.items():
        expected = theirs[hf_name(name, ours.config.family)].grad
        if name.endswith("key.bias"):  # softmax ignores it, so both gradients are rounding noise
            assert parameter.grad.abs().max() < 1e-6
        else:
            assert tiny.error(parameter.grad, expected) < TOLERANCE, name


def test_logits(twins):
    assert logits_error(*twins) < TOLERANCE


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_in_training_each_dropout_stands_where_hfs_does_and_has_its_rate(family, monkeypatch):
    """On both sides it is replaced by a function with no chance in it. No label may be seen."""

    def marked(x, p, training=True):
        return x + p * (3 * x).sin()

    rates = {"dropout": 0.1, "attention_dropout": 0.2, "activation_dropout": 0.3}
    hf = tiny.hf_model(family, **rates).train()
    hf.set_attn_implementation("eager")
    monkeypatch.setattr(F, "dropout", marked)
    monkeypatch.setattr(model_file, "dropout", marked)
    assert logits_error(converted(hf).train(), hf) < TOLERANCE


def test_teacher_forcing_loss_and_gradients(twins):
    ours, hf = twins
    batch = batch_for(hf)
    loss = rteafor.teacher_forcing(ours, batch, label_smoothing=0).loss
    expected = hf(batch.source, batch.source_mask.long(), labels=batch.labels).loss
    (loss + expected).backward()
    assert tiny.error(loss, expected) < TOLERANCE
    assert_equal_gradients(ours, hf)


def test_paired_forward_equals_two_full_passes_and_the_papers_equations(twins):
    ours, hf = twins
    batch = batch_for(hf)
    torch.manual_seed(0)
    out = rteafor.paired_forward(
        ours, batch, mask_id=3, keep=[], alpha=0.5, beta=0.4, label_smoothing=0.1
    )

    torch.manual_seed(0)
    views = batch.prefix, rteafor.mask_tokens(batch.prefix, 3, 0.4)
    real = batch.labels != -100
    p, q = (hf_logits(hf, batch, view)[real].log_softmax(-1) for view in views)
    nll = sum(F.cross_entropy(x, batch.labels[real], label_smoothing=0.1) for x in (p, q)) / 2
    divergence = partial(F.kl_div, log_target=True, reduction="batchmean")
    kl = (divergence(p, q) + divergence(q, p)) / 2

    (out.loss + nll + 0.5 * kl).backward()
    assert kl > 0.01
    assert tiny.error(torch.stack(out), torch.stack([nll + 0.5 * kl, nll, kl])) < TOLERANCE
    assert_equal_gradients(ours, hf)


def random_case(hf, seed):
    rng = random.Random(seed)
    search = Search(
        beam_size=rng.randint(1, 5),
        min_len=rng.choice([0, 0, 3, 7]),
        max_len=rng.randint(7, 20),
        length_penalty=rng.choice([-0.5, 0.0, 0.6, 1.0, 2.0]),
        no_repeat_ngram=rng.choice([0, 1, 2, 3, 3]),
        early_stopping=rng.random() < 0.5,
        forced_bos=rng.choice([None, 0]),
        forced_eos=rng.choice([None, hf.config.eos_token_id]),
    )
    lengths = [rng.randint(2, 12) for _ in range(rng.randint(1, 6))]
    return *tiny.padded(hf.config, lengths, seed), search


def test_beam_search_under_120_random_settings_per_family(twins):
    ours, hf = twins
    ended_early = []
    for seed in range(120):
        source, mask, search = random_case(hf, seed)
        found = tiny.best_ids(ours, source, mask, search)
        assert found == tiny.hf_search(hf, source, mask, search), (seed, search)
        ended_early += [2 < len(tokens) < search.max_len - 1 for tokens in found]
    assert 0.2 < sum(ended_early) / len(ended_early) < 0.9  # so every way of ending is exercised


def test_the_comparison_notices_the_wrong_gelu(twins, monkeypatch):
    ours, hf = twins
    monkeypatch.setitem(
        model_file.ACTIVATIONS, ours.config.activation, partial(F.gelu, approximate="tanh")
    )
    assert logits_error(ours, hf) > TOLERANCE


@pytest.mark.parametrize("bias", ["head.bias", "encoder.layers.0.self_attention.query.bias"])
def test_the_comparison_notices_a_dropped_bias(twins, bias):
    ours, hf = twins
    ours.get_parameter(bias).data = torch.zeros_like(ours.get_parameter(bias))
    assert logits_error(ours, hf) > TOLERANCE


def test_the_comparison_notices_a_wrong_length_penalty():
    ours = converted(hf := tiny.hf_model("pegasus"))

    def agrees(source, mask, search):
        wrong = replace(search, length_penalty=search.length_penalty + 0.1)
        return tiny.best_ids(ours, source, mask, wrong) == tiny.hf_search(hf, source, mask, search)

    assert not all(agrees(*random_case(hf, seed)) for seed in range(120))


@pytest.mark.parametrize("warmup", [0, 3])
def test_learning_rate_schedule(warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=3e-5)
    theirs = transformers.get_polynomial_decay_schedule_with_warmup(optimizer, warmup, 10)
    for step in range(1, 11):
        ours = rteafor.learning_rate(step, rteafor.Recipe(lr=3e-5, warmup=warmup, steps=10))
        assert ours == pytest.approx(theirs.get_last_lr()[0], rel=1e-9)
        optimizer.step()
        theirs.step()
