"""The ablations: which of them are the same thing, and what each puts in its views."""

from pathlib import Path

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import rteafor
from rteafor.data import Batch
from rteafor.extras.ablations import VariedViews
from rteafor.support.flags import Variant


@pytest.fixture(scope="module", params=tiny.FAMILIES)
def summarizer(request, hf_folders):
    return rteafor.load(hf_folders[request.param])


def outcome(summarizer, dropout=True, **changes):
    """The three figures of one batch's loss, and then its gradient."""
    model, method = summarizer.model, tiny.method_of(summarizer, **changes)
    model.train(dropout).zero_grad()
    torch.manual_seed(0)
    out = method(model, tiny.micro_batches(summarizer, 5, 10_000)[0])
    out.loss.backward()
    return torch.cat([torch.stack(out).detach(), tiny.flat_gradient(model)])


def views(summarizer, seed=0, rows=2000, beta=0.4, **changes):
    """Which tokens (B, 2, T - 1) of a summary are replaced, and what the views hold there."""
    true = torch.full((rows, 41), 200)
    torch.manual_seed(seed)
    masked = rteafor.mask_tokens(true, summarizer.mask_id, beta)
    first_beta = changes.get("first_beta", beta)
    varied = VariedViews(Variant(**changes), first_beta, summarizer.mask_id, [], range(0))
    found = varied.views(true, masked)
    assert (found[..., 0] == 200).all()
    return found[..., 1:] != 200, found[..., 1:]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"method": "pairwise"}, {"first_rate": 0, "rate": 0}),
        ({"method": "pairwise"}, {"beta": 0}),
        ({"method": "pairwise", "encoder_passes": 2}, {"rate": 0, "encoder_passes": 2}),
        ({"method": "pairwise", "augment": "model", "first_beta": 1}, {"method": "pairwise"}),
        ({"method": "augmentation"}, {"alpha": 0}),
        ({"method": "augmentation", "augment": "random"}, {"alpha": 0, "augment": "random"}),
        ({"first_beta": 0.9, "first_rate": 0}, {}),
    ],
)
def test_identities_hold_bit_for_bit_with_dropout(summarizer, one, other):
    assert torch.equal(outcome(summarizer, **one), outcome(summarizer, **other))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"method": "pairwise"}, {"method": "teacher-forcing"}),
        ({"encoder_passes": 2}, {}),
        ({"first_rate": 1, "first_beta": 0}, {}),
        ({"first_rate": 1, "first_beta": 1, "beta": 0}, {"beta": 1}),  # the views commute
        ({"augment": "model", "beta": 0}, {"method": "teacher-forcing"}),
    ],
)
def test_identities_that_hold_without_dropout(summarizer, one, other):
    found, expected = (outcome(summarizer, dropout=False, **flags) for flags in (one, other))
    torch.testing.assert_close(found[:3], expected[:3])
    assert tiny.error(found[3:], expected[3:]) < 1e-5


def test_every_variant_is_a_different_loss(summarizer):
    variants = [{"method": name} for name in ("teacher-forcing", "pairwise", "augmentation")]
    variants += [{}, {"augment": "random"}, {"augment": "model"}, {"encoder_passes": 2}]
    variants += [{"rate": 0.5}, {"first_rate": 1}, {"first_rate": 1, "first_beta": 0.1}]
    losses = {outcome(summarizer, **flags)[0].item() for flags in variants}
    assert len(losses) == len(variants)


@pytest.mark.parametrize("passes", [1, 2])
def test_only_two_passes_put_the_encoders_dropout_into_the_kl(summarizer, passes):
    method = tiny.method_of(summarizer, method="pairwise", encoder_passes=passes)
    model = summarizer.model.train()
    summarizer.model.decoder.eval()
    torch.manual_seed(0)
    kl = method(model, tiny.micro_batches(summarizer, 5, 10_000)[0]).kl
    assert kl > 1e-3 if passes == 2 else kl < 1e-9


@given(st.integers(0, 2**32 - 1), *[st.floats(0, 1)] * 2, *[st.floats(0.3, 1)] * 2)
def test_rates_choose_summaries_and_betas_choose_tokens(summarizer, seed, r1, r2, beta1, beta2):
    changes = {"first_rate": r1, "rate": r2, "first_beta": beta1, "beta": beta2}
    replaced, _ = views(summarizer, seed, **changes)
    augmented = replaced.any(-1)  # (B, 2)
    assert augmented.float().mean(0).tolist() == pytest.approx([r1, r2], abs=0.05)
    assert augmented.all(1).float().mean().item() == pytest.approx(r1 * r2, abs=0.05)
    for view, beta in enumerate([beta1, beta2]):
        if len(rows := replaced[augmented[:, view], view]) > 200:
            assert rows.float().mean().item() == pytest.approx(beta, abs=0.025)


def test_two_masked_views_are_masked_independently(summarizer):
    replaced, _ = views(summarizer, first_rate=1)
    assert replaced.all(1).float().mean().item() == pytest.approx(0.4 * 0.4, abs=0.005)


def test_random_tokens_are_any_word_equally_often_and_never_a_control_token(summarizer):
    seen, true = [], torch.full((8000, 41), 200)

    def spy(source, source_mask, views):
        seen.append(views)
        return torch.zeros(*views.shape, 1)

    torch.manual_seed(0)
    tiny.method_of(summarizer, augment="random")(spy, Batch(None, None, true, 0 * true, 1))
    tokens = seen[0][..., 1:]
    replaced = tokens != 200
    assert replaced.float().mean((0, 2)).tolist() == pytest.approx([0, 0.4], abs=0.005)
    words, counts = tokens[replaced].unique(return_counts=True)
    model, tokenizer = summarizer.model, summarizer.tokenizer
    control = tokenizer.control if model.config.family == "bart" else set(range(106))
    assert {*words.tolist(), 200} == set(range(model.config.vocab_size)) - control
    assert counts.max() < 1.6 * counts.min()


def test_a_model_generated_token_is_the_true_views_prediction_for_its_place(
    summarizer, monkeypatch
):
    calls, decode = [], summarizer.model.decode

    def recorded(sources, prefixes):
        calls.append((sources, prefixes[:, 0], decode(sources, prefixes)))
        return calls[-1][-1]

    monkeypatch.setattr(summarizer.model, "decode", recorded)
    outcome(summarizer, augment="model")
    (sources, true, logits), (same_sources, mixed, _) = calls  # there is no third pass
    torch.manual_seed(0)
    chosen = rteafor.mask_tokens(true, -1, 0.4, summarizer.keep) == -1
    expected = true.clone()
    for row, place in chosen.nonzero():
        expected[row, place] = logits[row, 0, place - 1].argmax()
    assert sources is same_sources and torch.equal(mixed, expected) and (mixed != true).any()


def test_the_flags_reach_the_run(command, train_flags):
    def log(*flags):
        folder = tiny.folder_of(command(*train_flags, "--steps", 1, *flags))
        return tiny.read_jsonl(folder / "log.jsonl")

    assert log("--method", "pairwise") == log("--rate", 0) != log("--first-rate", 1)
    assert log("--first-beta", 0.4) == log("--first-rate", 1)


def test_flags_that_clash_or_do_nothing_are_named(command, train_flags):
    clash = command(*train_flags, "--augment", "model", "--first-beta", 0.2, fails=True)
    assert "must then be the true one" in clash.message and not Path("runs").exists()
    unused = command(*train_flags, "--method", "augmentation", "--alpha", 1).err
    assert "makes no use of --alpha" in unused and "--alpha=" not in unused


@pytest.mark.parametrize("step", [0, 5, 10])
def test_scheduled_sampling_feeds_back_ever_more_of_its_own_guesses(summarizer, monkeypatch, step):
    model, seen = tiny.without_dropout(summarizer.model), []
    [batch] = tiny.micro_batches(summarizer, rows=200, max_tokens=10**6)
    guesses = model(batch.source, batch.source_mask, batch.prefix[:, None])[:, 0].argmax(-1)
    decode = model.decode
    monkeypatch.setattr(model, "decode", lambda s, x: seen.append(x[:, 0]) or decode(s, x))
    torch.manual_seed(0)
    tiny.method_of(summarizer, method="scheduled-sampling", steps=10)(model, batch, step=step)

    true, fed, guesses = batch.prefix[:, 1:], seen[-1][:, 1:], guesses[:, :-1]
    is_word = ~torch.isin(true, torch.tensor(summarizer.keep))
    assert ((fed == true) | (fed == guesses) & is_word).all()
    share = (fed != true)[is_word & (guesses != true)].float().mean().item()
    assert share == pytest.approx(step / 20, abs=0.04)
