"""Beam search on a fake model, whose right answers can be worked out by hand."""

import weakref
from math import exp, inf

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from toy import EOS, START, Bigrams

import rteafor
from rteafor.beam import Search, block_repeats


@pytest.mark.parametrize(("penalty", "winner"), [(0.0, [2, EOS]), (1.0, [3, 4, 5, EOS])])
def test_a_higher_length_penalty_favours_longer_summaries(penalty, winner):
    """Two tokens at log-probability -2, against four at -3."""
    short = {(START, 2): exp(-2), (2, EOS): 1}
    long = {(START, 3): exp(-3), (3, 4): 1, (4, 5): 1, (5, EOS): 1}
    found = Bigrams(short | long).search(beam_size=3, length_penalty=penalty, no_repeat_ngram=1)
    assert found == winner


def test_a_beam_finds_what_greedy_search_misses():
    start = {(START, 2): 0.6, (START, 3): 0.4}
    model = Bigrams(start | {(2, EOS): 0.4, (2, 4): 0.3, (3, EOS): 1})
    assert model.search(beam_size=1, length_penalty=0) == [2, EOS]
    assert model.search(beam_size=2, length_penalty=0) == [3, EOS]


def test_short_summaries_fill_the_pool_while_a_better_beam_is_alive():
    """Ending has a chance of a tenth at each step, so two poor summaries finish first."""
    goes_on = {(START, 2): 0.9, (2, 3): 0.9, (3, 4): 0.9, (4, EOS): 1}
    model = Bigrams(goes_on | {(START, EOS): 0.1, (2, EOS): 0.1, (3, EOS): 0.1})
    assert model.search(beam_size=2) == [2, 3, 4, EOS]
    assert model.search(beam_size=2, early_stopping=True) == [2, EOS]


def test_lengths_and_forced_tokens():
    keen = Bigrams({(START, EOS): 0.7, (START, 2): 0.3, (2, EOS): 0.7, (2, 2): 0.3})
    assert keen.search(beam_size=1) == [EOS]
    assert keen.search(beam_size=1, min_len=4) == [2, 2, 2, EOS]
    assert keen.search(beam_size=1, forced_bos=2) == [2, EOS]
    endless = Bigrams({(START, 2): 1, (2, 2): 1})
    assert endless.search(max_len=4) == [2, 2, 2]
    assert endless.search(max_len=4, forced_eos=EOS) == [2, 2, EOS]


def test_the_scores_of_a_bfloat16_model_are_not_rounded_again():
    model = Bigrams({(START, 2): 0.7, (2, EOS): 0.6})
    logits = model.next_logits(torch.tensor([START, 2])).bfloat16()
    model.next_logits = lambda tokens: logits[(tokens != START).long()]
    [found] = model.pool(beam_size=1, length_penalty=0)
    expected = logits.float().log_softmax(-1)[[0, 1], [2, EOS]].sum()
    assert found.score == pytest.approx(expected.item(), abs=1e-6)


def test_trigram_blocking_breaks_a_loop():
    loop = Bigrams({(START, 5): 1, (5, 6): 1, (6, 7): 0.9, (6, EOS): 0.1, (7, 5): 1})
    assert loop.search(beam_size=1, max_len=8) == [5, 6, 7, 5, 6, 7, 5]
    assert loop.search(beam_size=1, max_len=8, no_repeat_ngram=3) == [5, 6, 7, 5, 6, EOS]


def banned(tokens, size):
    log_probs = torch.zeros(1, 1, 10)
    block_repeats(log_probs, torch.tensor([[tokens]]), size)
    assert set(log_probs.unique().tolist()) <= {0, -inf}
    return set(log_probs.flatten().nonzero().flatten().tolist())


def test_exactly_the_repeat_is_banned():
    assert banned([5, 6, 7, 5, 6], 3) == {7}


@given(st.lists(st.integers(0, 3), min_size=1, max_size=20), st.integers(1, 5))
def test_tensor_bans_equal_a_python_loop(tokens, size):
    seen = [tokens[i : i + size] for i in range(len(tokens) - size + 1)]
    assert banned(tokens, size) == {word for word in range(10) if [*tokens, word][-size:] in seen}


@pytest.mark.parametrize(("family", "eos_bias"), [("bart", 4.0), ("pegasus", 2.5)])
def test_a_batch_equals_one_document_at_a_time(hf_folders, family, eos_bias):
    hf_folder = hf_folders[family]
    model = rteafor.load(hf_folder).model
    model.head.bias[model.config.eos_id] = eos_bias  # so that documents leave at different steps
    lengths = [12, 3, 7, 9, 2, 11, 5, 8, 4]
    source, mask = tiny.padded(tiny.hf_config(hf_folder), lengths)
    search = Search(beam_size=3, max_len=30)
    alone = [
        tiny.best_ids(model, source[None, b, :length], mask[None, b, :length], search)[0]
        for b, length in enumerate(lengths)
    ]
    assert tiny.best_ids(model, source, mask, search) == alone
    assert len(set(map(len, alone))) > 1


def test_a_group_of_documents_is_let_go_before_the_next_is_encoded(hf_folder, monkeypatch):
    model = rteafor.load(hf_folder).model
    encode, earlier, alive = model.encode, [], []

    def watched(*arguments):
        alive.append(sum(keys() is not None for keys in earlier))
        encoded = encode(*arguments)
        earlier.extend(weakref.ref(kv.keys) for kv in encoded)
        return encoded

    monkeypatch.setattr(model, "encode", watched)
    tiny.best_ids(model, *tiny.padded(tiny.hf_config(hf_folder), [60] * 20), Search(max_len=3))
    assert alive == [0, 0, 0]
