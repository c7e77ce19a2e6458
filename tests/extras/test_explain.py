"""`prefix`, and the figures of `explain`."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch

import rteafor
from rteafor.beam import Hypothesis
from rteafor.extras.explain import changes as explain_changes

DOCUMENT, SUMMARY = tiny.pairs(4)[3]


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
        for outcome, text in zip(changes, expected, strict=False):
            shown = outcome["changed"]["text"]
            assert shown == text or text.startswith(shown[:-2]) and shown[-1] == "…"
            assert outcome["usual"]["text"] == changes[0]["changed"]["text"]
        assert not changes[0]["usual"]["marks"]

    [pool] = summarizer.candidates([DOCUMENT], precision="fp32")
    pooled = [
        x["pool_score"] for step in model["steps"] for x in step["candidates"] if x["pool_score"]
    ]
    assert sorted(pooled, reverse=True)[:4] == pytest.approx([score for _, score in pool])
    assert model["written"] == pool[0][0]


@pytest.mark.parametrize(
    ("text", "other", "words"),
    [
        ("It shut in York.", "It shut, in Leeds", ["York"]),
        ("The mill shut today", "Today the mill shut", []),
        ("A record-high (3.6m) rise", "A record (3) high, 6m rise", ["record-high", "3.6m"]),
        ("£3.6m, 12,000 or 40%", "$3.6m, 12 000 or 40", ["£3.6m", "12,000", "40%"]),
        ("O'Neill's <mask> at 9:30", "O Neill's mask at 9", ["O'Neill's", "<mask>", "9:30"]),
        ("北京下雨，很冷", "北京下雪，很冷", ["雨"]),
    ],
)
def test_the_whole_words_that_the_other_line_lacks_are_marked(text, other, words):
    marks = explain_changes.marked(text, other)["marks"]
    assert [text[start:end] for start, end in marks] == words


@pytest.mark.parametrize("part", ["Londo", "£3.", "record-hi"])
def test_a_text_is_not_stopped_within_a_word(hf_folders, monkeypatch, part):
    summarizer = rteafor.load(hf_folders["bart"])
    written = summarizer.tokenizer.encode(f" shut in {part}")

    def search(model, source, source_mask, settings, opening):
        return [[Hypothesis(row[row >= 0].tolist() + written, 0.0)] for row in opening]

    monkeypatch.setattr(explain_changes, "beam_search", search)
    view = rteafor.explain(summarizer, DOCUMENT, "It", max_len=5)
    assert view.models["the model"]["changes"][0][0]["usual"]["text"] == "It shut in …"


def test_the_label_always_has_a_bar_and_no_two_bars_have_one_name(summarizer):
    twins = [summarizer.tokenizer.encode(text)[-1] for text in ("in a", "za")]
    summarizer.model.head.bias[twins] = 30  # "a" with its space, and without
    tokens = rteafor.explain(summarizer, DOCUMENT, "The mill shut", max_len=5).tokens
    assert any(token["label"] not in dict(token["top_p"] + token["top_q"]) for token in tokens)
    for token in tokens:
        bars = {bar["id"]: bar for bar in token["bars"]}
        assert bars[token["id"]]["p"] == token["p"] and bars[token["id"]]["q"] == token["q"]
    assert {bars[twin]["name"] for twin in twins} == {"␣a", "a"}


def test_the_page_opens_on_a_mistake_that_a_model_could_make(summarizer):
    def opening(**given):
        view = rteafor.explain(summarizer, DOCUMENT, "After a blizzard", max_len=5, **given)
        place, number = view.opening
        return place, view.words[place]["choices"][number]

    assert opening()[1]["kind"] == "runner-up"
    assert opening(mistakes={"blizzard": "flood"}) == (2, {"kind": "mistake", "text": "flood"})
    with pytest.raises(rteafor.UserError, match="'storm' is not among"):
        opening(mistakes={"storm": "flood"})


def steps_of(summarizer, **search):
    [model] = rteafor.explain(summarizer, DOCUMENT, "The", **search).models.values()
    return model["steps"]


def test_each_step_names_the_rule_that_acted(summarizer):
    eos, reasons, notes = summarizer.tokenizer.eos_id, set(), set()
    for eagerness, search in [
        (3.0, {"min_len": 6, "max_len": 30}),
        (2.0, {"max_len": 30, "beam_size": 3}),
        (3.0, {"max_len": 30, "beam_size": 2}),
        (3.0, {"max_len": 30, "beam_size": 2, "early_stopping": True}),
        (1.5, {"max_len": 30}),
        (-9.0, {"max_len": 20}),
    ]:
        summarizer.model.head.bias[eos] = eagerness
        steps = steps_of(summarizer, **search)
        assert steps[-1]["notes"][-1].startswith("The search stops, because")
        assert ("max_len" in steps[-1]["notes"][-1]) == (len(steps) == search["max_len"] - 1)
        for step in steps:
            notes |= {re.sub(r"“.*”|\d+", "_", note) for note in step["notes"]}
            for one in step["candidates"]:
                assert bool(one["reason"]) == (one["fate"] in ("dropped", "banned"))
                reasons.add(re.sub(r"“.*”|\d+", "_", one["reason"]))
                if "repeat" in one["reason"]:
                    assert one["reason"].endswith(f"{one['word'].strip()}”")
                if "min_len" in one["reason"] or "an ending" in one["reason"]:
                    assert one["word"] == " </s>"
    assert reasons >= {
        "too short: a summary may not end before _ tokens",
        "an ending must be among the top _ candidates",
        "only the top _ go on",
        "it would repeat _",
    }
    assert "The search stops, because all _ places in the pool are taken." in notes
    assert any(note.endswith("no beam is good enough to enter it.") for note in notes)
    assert "A beam overtakes: _ led before." in notes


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


def test_the_command_writes_the_page_and_prints_the_table(command, hf_folders, pairs_folder):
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
    command("--dataset", pairs_folder, "--model", hf_folders["bart"], "--steps=1", "--out=run")
    command("explain", "--model=run", "story.txt", "--summary=The", "--max-len=5")
    assert "up to 1 updates, by R-TeaFor" in Path("page.html").read_text("utf-8")
    assert "has no words" in command(*words, "--summary", "?!", fails=True).message


def test_a_mask_as_the_first_word_keeps_the_space_after_it(hf_folders):
    summarizer = rteafor.load(hf_folders["pegasus"])
    summarizer.model.head.bias[summarizer.tokenizer.encode("a")] = 50
    view = rteafor.explain(summarizer, DOCUMENT, "The mill", max_len=5, no_repeat_ngram=0)
    *_, after_mask = view.models["the model"]["changes"][0]
    assert after_mask["changed"]["text"].startswith("<mask> a")


def test_a_summary_that_leaves_the_pool_is_told_why(summarizer):
    summarizer.search = replace(summarizer.search, early_stopping=False)
    summarizer.model.head.bias[summarizer.tokenizer.eos_id] = 3
    view = rteafor.explain(summarizer, DOCUMENT, "The mill", length_penalty=3, min_len=3)
    steps = view.models["the model"]["steps"]
    entered = sum(x["fate"] == "pool" for step in steps for x in step["candidates"])
    left = sum("keeps only its best 4" in note for step in steps for note in step["notes"])
    assert left == entered - 4 > 0
