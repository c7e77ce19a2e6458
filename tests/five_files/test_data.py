"""Tokenizers and batches."""

from collections import Counter, namedtuple
from copy import deepcopy
from itertools import permutations
from math import ceil

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import rteafor
from rteafor import data, rteafor_loss
from rteafor.support.tokenizer import load_tokenizer


@pytest.fixture(scope="module")
def bart(hf_folders):
    return rteafor.load(hf_folders["bart"])


@pytest.fixture(scope="module")
def pegasus(hf_folders):
    return rteafor.load(hf_folders["pegasus"])


@given(st.text())
def test_bart_reads_back_any_text(bart, text):
    assert bart.tokenizer.decode(data.encode(bart.tokenizer, text, 10_000)) == text


def test_control_tokens_typed_in_an_article_stay_text(bart, pegasus):
    text = "a </s> b <s> <pad> <mask> <mask_2> c"
    for tokenizer in bart.tokenizer, pegasus.tokenizer:
        control = {*tokenizer.bos, tokenizer.eos_id, tokenizer.pad_id, tokenizer.mask_id}
        assert not control & set(tokenizer.encode(text))
    assert bart.tokenizer.decode(bart.tokenizer.encode(text)) == text


def test_pegasus_shifts_its_pieces_and_keeps_a_summarys_newlines(pegasus):
    tokenizer, summary = pegasus.tokenizer, "The mill was cleaned.\nNobody was hurt."
    assert tokenizer.encode("The mill") == [k + 103 for k in tokenizer.pieces.encode("The mill")]
    ids = tiny.batcher(pegasus).example("The mill", summary).target
    assert tokenizer.pieces.piece_to_id("<n>") + 103 in ids
    assert tokenizer.decode(ids) == summary


@pytest.mark.parametrize(
    ("family", "summary", "labels", "prefix"),
    [
        ("bart", [0, 7, 8, 2], [-100, 7, 8, 2], [2, 0, 7, 8]),
        ("pegasus", [7, 8, 1], [7, 8, 1], [0, 7, 8]),
    ],
)
def test_the_prefix_and_the_labels_of_a_summary(request, family, summary, labels, prefix):
    batch = tiny.batcher(request.getfixturevalue(family)).collate(
        [data.Example(summary, summary)], 1
    )
    assert (batch.labels.tolist(), batch.prefix.tolist()) == ([labels], [prefix])
    assert batch.weight == 3  # <s> does not count. PEGASUS's first word does, after its <pad>


def test_a_model_that_cannot_tell_its_first_two_positions_apart_learns_the_first_word(bart):
    """As bart-large cannot. Were <s> a label, it would have to split its bet with that word."""
    [batch] = tiny.micro_batches(bart, rows=1, max_tokens=1000)
    table = torch.zeros(batch.labels.size(1) - 1, bart.model.config.vocab_size, requires_grad=True)
    optimizer = torch.optim.Adam([table], lr=0.5)
    for _ in range(50):
        logits = torch.cat([table[:1], table])[None]
        optimizer.zero_grad()
        rteafor_loss(logits, logits, batch.labels, label_smoothing=0).loss.backward()
        optimizer.step()
    assert table[0].softmax(-1)[batch.labels[0, 1]] > 0.99


words = st.sampled_from(["The ", "bridge", " ", " " * 300, "\n", "é", "strengthened " * 30, "."])


@given(st.lists(words, max_size=60).map("".join), st.integers(3, 40))
def test_tokenizing_only_the_start_equals_tokenizing_all_and_cutting(bart, pegasus, text, max_len):
    for tokenizer in bart.tokenizer, pegasus.tokenizer:
        whole = [*tokenizer.bos, *tokenizer.encode(text)]
        expected = [*whole[: max_len - 1], tokenizer.eos_id]
        assert data.encode(tokenizer, text, max_len) == expected


def test_of_a_huge_document_only_the_start_is_tokenized(bart, monkeypatch):
    read, encode = [], bart.tokenizer.encode_all
    monkeypatch.setattr(
        bart.tokenizer, "encode_all", lambda x: read.extend(map(len, x)) or encode(x)
    )
    assert len(data.encode(bart.tokenizer, "The bridge is open. " * 500_000, 512)) == 512
    assert 0 < sum(read) < 20_000


def test_a_huge_run_of_unknown_characters_is_cut_too(pegasus, monkeypatch):
    read, encode = [], pegasus.tokenizer.encode_all
    monkeypatch.setattr(
        pegasus.tokenizer, "encode_all", lambda x: read.extend(map(len, x)) or encode(x)
    )
    assert len(data.encode(pegasus.tokenizer, "\u2603" * 18_000_000, 512)) < 5
    assert 0 < sum(read) < 1_000_000


def test_pairs_are_tokenized_only_when_their_turn_comes(bart, monkeypatch):
    read, encode = [], bart.tokenizer.encode_all
    monkeypatch.setattr(bart.tokenizer, "encode_all", lambda x: read.append(len(x)) or encode(x))
    next(tiny.batcher(bart).updates(tiny.pairs(1000), size=4, seed=0, steps=range(1, 500)))
    assert read == [4, 4]  # one call for the documents, and one for the summaries


@given(
    rows=st.integers(1, 120),
    size=st.integers(1, 9),
    world_size=st.integers(1, 5),
    max_tokens=st.integers(1, 300),
    seed=st.integers(0, 2**32 - 1),
)
def test_every_row_is_trained_on_once_per_epoch(bart, rows, size, world_size, max_tokens, seed):
    pairs = [(f"{row}" + " mill" * (row % 7), "a" * (1 + row % 5)) for row in range(rows)]
    second_epoch = range(ceil(rows / size) + 1, 2 * ceil(rows / size) + 1)
    seen, weights = Counter(), Counter()
    for rank in range(world_size):
        batcher = tiny.batcher(bart, max_tokens, rank, world_size)
        for update in batcher.updates(pairs, size, seed, second_epoch):
            assert update.batches  # or the other processes would wait for ever
            for batch in update.batches:
                (B, S), T = batch.source.shape, batch.labels.size(1)
                assert B == 1 or max_tokens >= B * (S + 4 * T)
                weights[update.step] += batch.weight
                seen.update(
                    map(bart.tokenizer.decode, batch.source.tolist() if batch.weight else [])
                )
    assert seen == Counter(document for document, _ in pairs)
    assert list(weights.values()) == pytest.approx([1] * len(second_epoch))


def test_updates_hold_similar_lengths_and_change_with_the_epoch_and_the_seed():
    lengths = np.random.default_rng(0).integers(1, 1000, 4000)
    plan = data.shuffle(lengths, 16, seed=0, epoch=0)
    assert sum(lengths[rows].max() * len(rows) for rows in plan) < 1.05 * lengths.sum()
    for other in data.shuffle(lengths, 16, seed=0, epoch=1), data.shuffle(lengths, 16, 1, 0):
        assert not set(map(frozenset, plan)) & set(map(frozenset, other))


def test_short_and_long_updates_come_in_no_order():
    lengths = np.random.default_rng(0).integers(1, 1000, 4000)
    means = [lengths[rows].mean() for rows in data.shuffle(lengths, 16, seed=0, epoch=0)]
    assert 0.4 < np.mean(np.diff(means) > 0) < 0.6


def test_every_epoch_update_and_process_has_its_own_chance(bart):
    def updates(rank):
        return list(tiny.batcher(bart, 999, rank, 2).updates(tiny.pairs(12), 4, 0, range(1, 7)))

    assert len({update.seed for rank in (0, 1) for update in updates(rank)}) == 12
    rows = [update.batches[0].source.tolist() for update in updates(0)]
    assert rows[:3] != rows[3:]


def test_the_source_mask_hides_exactly_the_padding(bart):
    batcher = tiny.batcher(bart)
    examples = [batcher.example(*pair) for pair in tiny.pairs(4)]
    lengths = batcher.collate(examples, 1).source_mask.sum(1).tolist()
    assert lengths == [len(example.source) for example in examples] and len(set(lengths)) > 1


@pytest.mark.parametrize("copy", [lambda tokenizer: tokenizer, deepcopy])
def test_encoding_changes_nothing_in_a_tokenizer_that_another_thread_may_use(hf_folder, copy):
    """Some versions of the tokenizers library raise "Already borrowed" if it does."""
    tokenizer = copy(rteafor.load(hf_folder).tokenizer)
    expected = tokenizer.encode("The mill </s> shut")
    name = "bpe" if hasattr(tokenizer, "bpe") else "unigram"
    ReadOnly = namedtuple("ReadOnly", "encode_batch_fast")
    setattr(tokenizer, name, ReadOnly(getattr(tokenizer, name).encode_batch_fast))
    assert tokenizer.encode("The mill </s> shut") == expected and tokenizer.eos_id not in expected


@pytest.mark.parametrize("ending", [" .\n", ".\n", " . \n", " .\r\n", ".\n\n", " !\n"])
def test_trigram_blocking_lets_pegasus_end_any_number_of_lines(real_data, ending):
    tokenizer = load_tokenizer(real_data / "pegasus-xsum", "pegasus")
    summary = ending.join(["Rain fell", "Roads shut", "Schools closed", "Nobody came ."])
    ids = data.Batcher(tokenizer, 0, 8, 64, 1).example("", summary).target
    trigrams = list(zip(ids, ids[1:], ids[2:], strict=False))
    assert len(set(trigrams)) == len(trigrams) and tokenizer.decode(ids).count("\n") == 3


@pytest.mark.long
def test_a_pegasus_that_has_learned_cnndms_highlights_can_write_them():
    rows = list(permutations(["Rain", "Snow", "Wind", "Fog", "Hail"], 3))[:40]
    pairs = [(" ".join(row), "{} fell .\n{} rose .\n{} left .".format(*row)) for row in rows]
    tidy = [(document, summary.replace(" .", ".")) for document, summary in pairs]
    summarizer = rteafor.untrained(tidy, width=64)  # like the real vocabulary, it has no " ."
    settings = {"steps": 300, "dropout": 0, "weight_decay": 0, "label_smoothing": 0}
    rteafor.finetune(summarizer, pairs, preset="cnndm", method="teacher-forcing", **settings)
    written = summarizer.summarize([document for document, _ in pairs])
    assert summarizer.search.no_repeat_ngram == 3
    assert written == [summary for _, summary in tidy]


def test_a_line_break_that_is_typed_as_pegasus_spells_it_is_one(summarizer):
    real = "Rain fell .\nRoads shut .\nAll is well ."
    batcher = tiny.batcher(summarizer)
    for typed in "<n>", " <n> ":
        assert batcher.example("", real.replace("\n", typed)) == batcher.example("", real)
