"""`prefix`, and the figures of `explain`."""

from pathlib import Path

import pytest
import tiny
import torch

import rteafor
from rteafor.support.explain import changes as explain_changes

DOCUMENT, SUMMARY = tiny.pairs(4)[3]


@pytest.fixture
def summarizer(hf_folder):
    summarizer = rteafor.load(hf_folder)
    rteafor.finetune(summarizer, tiny.pairs(1), steps=1, lr=0, max_len=16)  # so that <s> is forced
    return summarizer


@pytest.mark.parametrize(("prefix", "message"), [("a " * 99, "no room"), (["a", "b"], "one each")])
def test_a_prefix_that_will_not_do(summarizer, prefix, message):
    with pytest.raises(rteafor.UserError, match=message):
        summarizer.summarize([DOCUMENT], prefix=prefix)


def test_each_change_and_the_steps_are_the_real_searchs(summarizer):
    before = torch.get_rng_state()
    view = rteafor.explain(summarizer, DOCUMENT, "After a blizzard")
    [model] = view.models.values()
    assert torch.equal(torch.get_rng_state(), before)
    assert [choice["kind"] for choice in view.words[2]["choices"]][-2:] == ["document", "mask"]
    for word, changes in zip(view.words, model["changes"], strict=True):
        prefixes = [view.summary[: word["start"]] + x["text"] for x in word["choices"][:-1]]
        greedy = {"beam_size": 1, "max_len": 60, "precision": "fp32"}
        expected = summarizer.summarize([DOCUMENT] * len(prefixes), prefix=prefixes, **greedy)
        for prefix, parts, text in zip(prefixes, changes, expected, strict=False):
            shown = prefix + "".join(part for part, fate in parts if fate != "lost")
            assert (
                shown == text or text.startswith(shown[:-2].rstrip(" \ufffd")) and shown[-1] == "…"
            )
        assert {fate for _, fate in changes[0]} <= {"same"}

    [pool] = summarizer.candidates([DOCUMENT], precision="fp32")
    pooled = [x["pooled"] for step in model["steps"] for x in step["candidates"] if x["pooled"]]
    assert sorted(pooled, reverse=True)[:4] == pytest.approx([score for _, score in pool])
    assert model["written"] == pool[0][0]


def test_what_changed_is_marked():
    parts = [(" shut", "lost"), (" in", "same"), (" Leeds", "new"), (" on Monday.", "same")]
    assert explain_changes.marked(" shut in York on Monday.", " in Leeds on Monday.") == parts
    assert explain_changes.marked(" in York on …", " in …") == [(" in", "same"), (" …", "same")]
    assert {fate for _, fate in explain_changes.marked(" in …", " in York on …")} == {"same"}


def test_a_prefix_loses_no_letter_in_silence(hf_folders):
    with pytest.raises(rteafor.UserError, match="cannot write"):
        rteafor.load(hf_folders["pegasus"]).summarize([DOCUMENT], prefix="Øystein")


def test_limits_are_stated(summarizer, monkeypatch):
    monkeypatch.setattr(explain_changes, "MOST_WORDS", 2)
    with pytest.warns(UserWarning, match="1 of 1 documents are cut at 64"):
        view = rteafor.explain(summarizer, DOCUMENT * 9, SUMMARY)
    assert "first 2 words" in view.limits[0] and "first 64 tokens" in view.limits[1]
    with pytest.raises(rteafor.UserError, match="over the limit of 64 tokens"):
        rteafor.explain(summarizer, DOCUMENT, SUMMARY * 20)


def test_the_command_writes_the_page_and_prints_the_table(command, hf_folders):
    Path("story.txt").write_text(DOCUMENT)
    models = [word for folder in hf_folders.values() for word in ("--model", folder)]
    words = "explain", *models, "story.txt", "--max-len", 8, "--summary", "The mill"
    out = command(*words, "--output", "a.html").out
    assert out.count("masked input") == 2 and out.endswith("Saved in a.html\n")
    own = command("explain", "--model", hf_folders["pegasus"], "story.txt", "--min-len", 8)
    assert own.out.count("\n") > 10 and Path("page.html").exists()  # of the model's own summary
    command(*words, "--output", "page.html")
    assert "no earlier page" in command(*words, "--output", "story.txt", fails=True).message
    assert Path("story.txt").read_text() == DOCUMENT
    assert "has no words" in command(*words, "--summary", "?!", fails=True).message
