"""The drop after one wrong word: which mistakes are made, and what is scored."""

from dataclasses import replace

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import rteafor
from experiments import wrong_word
from rteafor.extras import demo
from rteafor.support.devices import Machine

CPU = Machine("cpu", "fp32", decode_batch=3)


def test_on_the_demo_it_is_the_event_that_is_wrong():
    stories = demo.stories("test")
    found = wrong_word.mistakes(demo.pairs("test"))
    assert len(found) == len(stories)
    for story, mistake in zip(stories, found, strict=True):
        assert mistake.true.endswith(f" a {story.facts.event}")
        assert mistake.wrong.split()[-1] in set(demo.EVENTS) - {story.facts.event}


def test_a_name_of_several_words_is_swapped_whole():
    names = ["aarhus airport", "alan bean", "york", "old mill", "red hall"]
    pairs = [(f"{x} | is | place {n}", f"{x} is nice, says {n}.") for n, x in enumerate(names)]
    assert wrong_word.mistakes(pairs)[0] == (0, "aarhus airport", "alan bean", " is nice, says 0.")


TEXT = st.lists(st.sampled_from([*"abcdefghijkl", "m,", "雨"]), max_size=6).map(" ".join)


@given(st.lists(st.tuples(TEXT, TEXT), max_size=12))
def test_a_mistake_is_never_in_the_rows_own_texts(pairs):
    for row, true, wrong, rest in wrong_word.mistakes(pairs):
        assert true + rest == pairs[row][1] and wrong_word.words_of(rest)
        assert wrong_word.words_of(wrong)[-1] not in wrong_word.words_of(" ".join(pairs[row]))


def test_the_model_writes_on_as_it_does_after_a_prefix(hf_folder):
    summarizer = rteafor.load(hf_folder)
    rteafor.finetune(summarizer, tiny.pairs(1), steps=1, lr=0, max_len=9)
    summarizer.model.head.bias[summarizer.tokenizer.eos_id] = -100
    document, opening = tiny.pairs(1)[0][0], "After a storm"
    [rest] = wrong_word.write_on(summarizer, [document], [opening], summarizer.search, CPU)
    max_len = 9 + len(summarizer.opening_ids(opening, replace(summarizer.search, max_len=60)))
    expected = summarizer.summarize([document], prefix=opening, max_len=max_len, precision="fp32")
    assert [(opening + rest).strip()] == expected and rest


def test_only_what_follows_is_scored(hf_folders, monkeypatch):
    written = {"York": " mill has shut", "Leeds": " mill is open"}
    monkeypatch.setattr(wrong_word, "write_on", lambda _, __, x, *___: [written[x[0]]])
    mistakes = [wrong_word.Mistake(0, "York", "Leeds", " mill has shut")]
    [found] = wrong_word.scores(rteafor.load(hf_folders["bart"]), [("a", "b")], mistakes, CPU)
    assert found == pytest.approx([100, 100 / 3, 200 / 3])
