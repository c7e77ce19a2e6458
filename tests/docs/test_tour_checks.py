"""Each of the tour's checks accepts right answers, and names each usual mistake."""

import inspect

import pytest
import torch
import torch.nn.functional as F

import rteafor
from docs import tour_answers, tour_checks

CHECKS = {
    "mask_tokens": tour_checks.check_mask,
    "nll_loss": tour_checks.check_nll,
    "kl_loss": tour_checks.check_kl,
    "my_method": tour_checks.check_method,
}
REAL = "real = labels != -100"
EVERY_POSITION = "labels = labels.clamp(min=0); real = labels >= 0"
MASK_LABELS = "batch = batch._replace(labels=mask_tokens(batch.labels, mask_id, -100, beta))"


@pytest.mark.parametrize("name", CHECKS)
def test_the_answers_pass(capsys, name):
    assert CHECKS[name](getattr(tour_answers, name)) and capsys.readouterr().out == "Right.\n"


def test_other_right_answers_pass():
    def mask_tokens(prefix, mask_id, pad_id, beta):
        return rteafor.mask_tokens(prefix, mask_id, beta, [pad_id])

    def nll_loss(p, q, labels):
        return F.cross_entropy(torch.cat([p, q]).mT, labels.repeat(2, 1))

    def my_method(model, batch, *, mask_id, alpha, beta):
        views = rteafor.mask_tokens(batch.prefix, mask_id, beta, [0]), batch.prefix
        q, p = (model(batch.source, batch.source_mask, view[:, None])[:, 0] for view in views)
        return rteafor.rteafor_loss(p, q, batch.labels, alpha, label_smoothing=0).loss

    assert all(CHECKS[answer.__name__](answer) for answer in (mask_tokens, nll_loss, my_method))
    assert tour_checks.check_kl(lambda *views: rteafor.rteafor_loss(*views).kl)


@pytest.mark.parametrize(
    ("name", "old", "new", "named"),
    [
        ("mask_tokens", "hide[:, 0] = False", "pass", "masks the start token"),
        ("mask_tokens", "hide &= prefix != pad_id", "pass", "masks padding"),
        ("mask_tokens", "masked_fill(", "masked_fill_(", "in place"),
        ("mask_tokens", "< beta", "> beta", "keeps a token with chance"),
        ("mask_tokens", "< beta", "< 0.4", "of 0.3, it masks"),
        ("mask_tokens", "rand(prefix.shape)", "rand(12).repeat(400, 1)", "the same places"),
        ("nll_loss", REAL, EVERY_POSITION, "padding is counted"),
        ("nll_loss", "labels[real])", 'labels[real], reduction="sum")', "it is a sum"),
        ("nll_loss", "(nll_p + nll_q) / 2", "nll_p + nll_q", "½ is missing"),
        ("nll_loss", "(nll_p + nll_q) / 2", "nll_q", "only one view"),
        ("nll_loss", "F.cross_entropy", "F.nll_loss", "log-probabilities"),
        ("nll_loss", "(nll_p + nll_q)", "-(nll_p + nll_q)", "sign is wrong"),
        (
            "nll_loss",
            "F.cross_entropy(p_logits[real], labels[real])",
            "p_logits.gather(-1, labels[..., None])",
            "padded with -100",
        ),  # noqa: E501
        ("kl_loss", "(kl_pq + kl_qp) / 2", "kl_pq", "one-way KL"),
        ("kl_loss", "(kl_pq + kl_qp) / 2", "kl_qp", "one-way KL"),
        ("kl_loss", "(kl_pq + kl_qp) / 2", "(kl_pq + kl_pq) / 2", "one-way KL"),
        ("kl_loss", REAL, EVERY_POSITION, "padding is counted"),
        ("kl_loss", ".mean()", ".sum()", "it is a sum"),
        ("kl_loss", ".mean()", "", "one number, a mean"),
        ("kl_loss", ".sum(-1)", ".mean(-1)", "averages over the vocabulary"),
        ("kl_loss", "p_logits[real]", "p_logits.detach()[real]", "no gradient"),
        (
            "my_method",
            "    p_logits, q",
            f"    {MASK_LABELS}\n    p_logits, q",
            "labels are masked",
        ),
        ("my_method", "mask_tokens(batch.prefix", "mask_tokens(batch.labels", "labels are masked"),
        (
            "my_method",
            "batch.labels)",
            "batch.labels.masked_fill(masked == 3, -100))",
            "labels are masked",
        ),  # noqa: E501
        ("my_method", "batch, masked)", "batch, batch.prefix)", "both views are the true one"),
        ("kl_loss", "log_p.exp()", "log_p.exp().detach()", "not its gradient"),
        ("mask_tokens", "rand(prefix.shape)", "rand_like(prefix)", "holds integers"),
        ("mask_tokens", "    hide = ", "    torch.manual_seed(1); hide = ", "in every call"),
        ("nll_loss", "[real]", "", "V on axis 1"),
        ("my_method", "PAD_ID, beta", "-100, beta", "masks padding"),
        ("my_method", "mask_id, PAD_ID", "PAD_ID, mask_id", "order of the arguments"),
        ("my_method", "kl_loss(p_logits, q_logits, batch.labels)", "...", "earlier exercises"),
        (
            "my_method",
            "batch.labels)\n    return",
            "batch.prefix)\n    return",
            "padding is counted",
        ),
        ("my_method", "alpha * kl", "0.04 * kl", "not the number 0.04"),
        ("my_method", "PAD_ID, beta", "PAD_ID, 0.4", "not `beta`"),
        ("my_method", "nll + alpha * kl", "nll", "KL term is missing"),
        ("my_method", "nll + alpha * kl", "nll + kl", "weighted by `alpha`"),
        ("my_method", "nll + alpha * kl", "alpha * (nll + kl)", "KL term alone"),
        ("my_method", "nll + alpha * kl", "(nll + alpha * kl).item()", "Return a tensor"),
    ],
)
def test_a_usual_mistake_is_named(capsys, name, old, new, named):
    source = inspect.getsource(getattr(tour_answers, name))
    assert old in source
    names = dict(vars(tour_answers))
    exec(source.replace(old, new), names)
    assert not CHECKS[name](names[name])
    assert named in capsys.readouterr().out
