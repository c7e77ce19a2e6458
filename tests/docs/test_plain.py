"""docs/plain.py computes what the five files do."""

import re

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import rteafor
from docs import plain
from rteafor import beam

CONSTANTS = {"alpha": rteafor.ALPHA, "beta": rteafor.BETA}
CONSTANTS |= {"label_smoothing": rteafor.LABEL_SMOOTHING}


@pytest.fixture
def summarizer(hf_folders):
    return rteafor.load(hf_folders["pegasus"])


def test_the_batch_the_loss_and_the_gradients(summarizer):
    model, pairs = tiny.without_dropout(summarizer.model).train(), tiny.pairs(6)
    batcher, mask_id = tiny.batcher(summarizer), summarizer.mask_id
    fast = batcher.collate([batcher.example(*pair) for pair in pairs], 1)
    slow = plain.make_batch(model, summarizer.tokenizer, pairs)
    assert all(map(torch.equal, slow, [fast.source, fast.prefix, fast.labels]))
    assert not fast.source_mask.all() and (fast.labels == -100).any()

    def differentiated(loss_of, *arguments, **settings):
        torch.manual_seed(0)
        model.zero_grad()
        loss = loss_of(model, *arguments, **settings)
        getattr(loss, "loss", loss).backward()
        return getattr(loss, "loss", loss), tiny.flat_gradient(model)

    ours = differentiated(plain.loss_of, slow, mask_id)
    keep = summarizer.keep
    theirs = differentiated(rteafor.paired_forward, fast, mask_id=mask_id, keep=keep, **CONSTANTS)
    assert tiny.error(ours[0], theirs[0]) < 1e-6 and tiny.error(ours[1], theirs[1]) < 1e-5


@pytest.mark.parametrize(("size", "penalty"), [(1, 1.0), (2, 0.0), (3, 2.0), (4, 1.0)])
def test_the_tokens_of_the_search(summarizer, hf_folders, size, penalty):
    model, lengths = summarizer.model, [12, 3, 7, 9, 2, 11, 5, 8]
    source, mask = tiny.padded(tiny.hf_config(hf_folders["pegasus"]), lengths)
    search = beam.Search(beam_size=size, max_len=12, length_penalty=penalty, early_stopping=True)
    seen = set()
    for eagerness in 2.0, 3.0, 4.0:
        model.head.bias[model.config.eos_id] = eagerness
        found = [
            plain.beam_search(model, row[:length].tolist(), size, search.max_len, penalty)
            for row, length in zip(source, lengths, strict=True)
        ]
        assert found == tiny.best_ids(model, source, mask, search)
        seen |= set(map(len, found))
    assert len(seen) > 1


@given(st.lists(st.integers(0, 3), min_size=1, max_size=20))
def test_the_banned_tokens(tokens):
    log_probs = torch.zeros(1, 1, 4)
    beam.block_repeats(log_probs, torch.tensor([[tokens]]), 3)
    assert plain.repeats(tokens) == {token for token in range(4) if log_probs[0, 0, token] < 0}


TEXTS = st.lists(
    st.sampled_from(["The", "the", "mill,", "mill", "closed.", "3.5", "-"]), min_size=1
)


@given(TEXTS.map(" ".join), TEXTS.map(" ".join))
def test_the_score_where_no_two_words_share_a_stem(summary, reference):
    full = rteafor.rouge([summary], [reference])["rouge1"]
    assert plain.rouge_1(summary, reference) == pytest.approx(full)


def test_it_learns_and_prints_summaries_and_a_score(capsys):
    plain.main(steps=40, tests=3)
    out = capsys.readouterr().out
    assert out.count("\nmodel: ") == 3
    assert float(re.search(r"ROUGE-1 on 3 unseen documents: (.*)", out)[1]) > 30


def test_it_is_short():
    assert len((tiny.ROOT / "docs/plain.py").read_bytes().splitlines()) < 200
