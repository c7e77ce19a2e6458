"""load, finetune, summarize and save, and what a researcher can change."""

import json
import platform
import shutil
from copy import deepcopy
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import tiny
import torch

import rteafor
from rteafor import convert_weights
from rteafor.support import sizing
from rteafor.support.leakage import TrainingData
from rteafor.support.validation import Validation

PAIRS = tiny.pairs(10)
DOCUMENTS = [document for document, _ in PAIRS[:5]]


@pytest.fixture
def summarizer(hf_folders):
    return rteafor.load(hf_folders["bart"])


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "teacher-forcing", "epochs": 2, "batch_size": 3, "lr": 1e-3, "seed": 5},
        {"preset": "xsum", "steps": 3, "beta": 0.7, "dropout": 0.3, "precision": "bf16"},
    ],
)
def test_the_command_and_the_library_are_one_path(command, hf_folder, pairs_folder, settings):
    settings = settings | {"device": "cpu", "max_len": 12, "min_len": 6}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    command("--dataset", pairs_folder, "--model", hf_folder, *flags, "--save-every=99", "--out=run")
    summarizer = rteafor.load(hf_folder)
    log = rteafor.finetune(summarizer, PAIRS, **settings)
    theirs = tiny.read_jsonl(Path("run/log.jsonl"))
    assert log == [{name: line[name] for name in log[0]} for line in theirs]

    documents = [row["document"] for row in tiny.read_jsonl(pairs_folder / "test.jsonl")]
    expected = [row["prediction"] for row in tiny.read_jsonl(Path("run/predictions.jsonl"))]
    machine = {"device": "cpu", "precision": settings.get("precision", "auto")}
    assert summarizer.summarize(documents, **machine) == expected
    assert rteafor.load("run").search == summarizer.search


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_summarizing_changes_nothing_of_the_training_that_follows(summarizer, precision):
    other, search = deepcopy(summarizer), summarizer.search
    summarizer.summarize(DOCUMENTS, precision=precision, beam_size=2, max_len=9)
    assert summarizer.search == search
    logs = [rteafor.finetune(x, PAIRS, steps=3, device="cpu") for x in (summarizer, other)]
    assert logs[0] == logs[1] and len(logs[0]) == 3


def test_summaries_come_in_the_order_of_any_iterable(summarizer):
    options = {"precision": "fp32", "min_len": np.int64(8), "max_len": 8}
    alone = [summarizer.summarize([document], **options)[0] for document in DOCUMENTS]
    together = summarizer.summarize(iter([" ", *DOCUMENTS]), decode_batch=2, **options)
    assert together == ["", *alone] and all(alone) and summarizer.summarize([]) == []


def test_a_model_is_saved_over_an_earlier_save_and_over_nothing_else(
    summarizer, hf_folders, tmp_path
):
    summarizer.save(tmp_path / "mine")
    again = rteafor.load(tmp_path / "mine")
    again.save(tmp_path / "mine")  # over the very file that it was read from
    rteafor.finetune(again, zip(*zip(*PAIRS, strict=True), strict=True), steps=2, beam_size=2)
    again.save(str(tmp_path / "mine"))
    saved = rteafor.load(tmp_path / "mine")
    assert torch.equal(saved.model.head.weight, again.model.head.weight.cpu())
    assert saved.search.beam_size == 2
    with pytest.raises(rteafor.UserError, match="holds other files"):
        summarizer.save(shutil.copytree(hf_folders["bart"], tmp_path / "theirs"))
    assert tiny.contents(tmp_path / "theirs") == tiny.contents(hf_folders["bart"])


@pytest.mark.parametrize(
    "wrong",
    [
        {"bta": 0.4},
        {"beta": 1.5},
        {"beta": "0.4"},
        {"beta": None},
        {"lr": float("nan")},
        {"steps": 0},
        {"steps": 2.5},
        {"epochs": 2, "steps": 2},
        {"method": "rdrop"},
        {"preset": "xsun"},
        {"device": "tpu"},
        {"precision": "half"},
        {"max_tokens": 0},
        {"max_source_len": 65},
        {"min_len": 13, "max_len": 12},
        {"early_stopping": "never"},
    ],
    ids=str,
)
def test_a_wrong_argument_is_named_and_changes_nothing(summarizer, wrong):
    search = summarizer.search
    with pytest.raises(rteafor.UserError, match=next(iter(wrong))):
        rteafor.finetune(summarizer, PAIRS, **wrong)
    assert summarizer.search == search


@pytest.mark.parametrize("wrong", [{"beams": 4}, {"beam_size": 0}, {"decode_batch": 0}], ids=str)
def test_a_wrong_search_setting_is_named(summarizer, wrong):
    with pytest.raises(rteafor.UserError, match=next(iter(wrong))):
        summarizer.summarize(DOCUMENTS, **wrong)


@pytest.mark.parametrize(
    "pairs", ["ab", ("ab", "cd"), [{"story": "a", "summary": "b"}], [("a", 7)], [("a", " ")]]
)
def test_what_is_not_pairs_is_not_taken_apart(summarizer, pairs):
    with pytest.raises(rteafor.UserError, match="pairs"):
        rteafor.finetune(summarizer, pairs)


@pytest.mark.parametrize("documents", ["The mill", {"document": "a"}, PAIRS, [7]])
def test_what_is_not_a_list_of_documents_is_not_taken_apart(summarizer, documents):
    with pytest.raises(rteafor.UserError, match="documents"):
        summarizer.summarize(documents)


@pytest.mark.parametrize(
    ("call", "ours"),
    [
        (lambda s: s.summarize(DOCUMENTS, num_beams=4), "beam_size"),
        (lambda s: s.candidates(DOCUMENTS, max_new_tokens=4), "max_len"),
        (lambda s: rteafor.finetune(s, PAIRS, learning_rate=1), "lr"),
        (lambda s: rteafor.finetune(s, PAIRS, eval_dataset=PAIRS), "validation"),
    ],
)
def test_a_keyword_of_transformers_is_answered_with_ours(summarizer, call, ours):
    with pytest.raises(rteafor.UserError, match=f"Try `{ours}`"):
        call(summarizer)


def test_both_keep_the_weights_that_write_best_and_not_those_of_the_lowest_loss(command):
    """The validation summaries end in a word that is never learned, so their loss soon rises."""
    pairs = [(f"{x} {y} shut today", f"{x} {y}") for x in "abcdefgh" for y in "ijklmnop"]
    held_out = [(document, f"{summary} today") for document, summary in pairs[::9]]
    Path("pairs").mkdir()
    for split, rows in {"train": pairs, "validation": held_out, "test": held_out}.items():
        tiny.write_jsonl(Path(f"pairs/{split}.jsonl"), [{"text": a, "summary": b} for a, b in rows])
    settings = {"steps": 60, "batch_size": 16, "lr": 0.02, "label_smoothing": 0}
    settings |= {"max_target_len": 8, "precision": "fp32", "device": "cpu"}
    summarizer = rteafor.untrained(pairs, width=32, depth=1)
    summarizer.save("start")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    command("--dataset=pairs", "--model=start", *flags, "--out=run")
    log = rteafor.finetune(summarizer, pairs, validation=held_out, **settings)
    assert log == tiny.read_jsonl(Path("run/log.jsonl"))

    validated = [line for line in log if "validation_loss" in line]
    best = max(line["validation_rouge1"] for line in validated)
    assert min(validated, key=lambda line: line["validation_loss"])["validation_rouge1"] < best
    documents, references = zip(*held_out, strict=True)
    for kept in summarizer, rteafor.load("run"):
        summaries = kept.summarize(documents, beam_size=1, precision="fp32")
        assert rteafor.rouge(summaries, references)["rouge1"] == pytest.approx(best)
    assert torch.equal(summarizer.model.head.weight, rteafor.load("run").model.head.weight)


def test_the_last_weights_are_not_kept_if_they_write_worse(summarizer, monkeypatch):
    scores, weights = iter([3.0, 9.0, 5.0]), []

    def rouge1(_, summarizer):
        weights.append(summarizer.model.head.weight.detach().clone())
        return next(scores)

    monkeypatch.setattr("rteafor.support.validation.Validation.rouge1", rouge1)
    rteafor.finetune(summarizer, PAIRS[2:], validation=PAIRS[:2], steps=3, lr=0.01)
    assert [torch.equal(summarizer.model.head.weight, x) for x in weights] == [False, True, False]


@pytest.mark.parametrize(("rows", "written"), [(384, 300), (8000, 800), (200_000, 1600)])
def test_the_weights_are_chosen_on_hundreds_of_summaries_even_in_a_short_run(
    summarizer, rows, written
):
    config = summarizer.model.config
    recipe, search = rteafor.make_recipe(config, {}, {"steps": 3 * rows // 16})
    machine = sizing.choose_machine(config, search, {})
    pairs = TrainingData(PAIRS[:1] * rows, PAIRS[1:2] * 5000, set())
    validation = Validation(pairs, set(), recipe, summarizer.batcher(recipe, machine), machine)
    assert len(validation.written) == written


def test_a_document_is_read_to_the_models_own_length_and_what_is_cut_is_counted_first():
    summarizer = rteafor.untrained([("a b", "a")], width=8, depth=1)
    summarizer.make_room(1024)
    word, seen = len(summarizer.tokenizer.encode("a")), []

    def method(model, batch):
        seen.append((batch.source.size(1), len(notices)))
        return rteafor.teacher_forcing(model, batch, label_smoothing=0)

    pairs = [("a " * (900 // word), "a"), ("a " * 2000, "b " * 200)]
    with pytest.warns(UserWarning) as notices:
        rteafor.finetune(summarizer, pairs, method=method, steps=2, batch_size=1)
    assert sorted(seen) == [(901, 2), (1024, 2)]
    assert [str(notice.message).partition(" tokens")[0] for notice in notices] == [
        "1 of 2 documents are cut at 1024",
        "1 of 2 summaries are cut at 128",
    ]
    with pytest.warns(UserWarning, match="1 of 2 documents are cut at 1024"):
        summarizer.summarize([document for document, _ in pairs], max_len=3)


@pytest.mark.parametrize("progress", [True, False])
def test_progress_is_shown_unless_it_is_turned_off(summarizer, capsys, progress):
    rteafor.finetune(summarizer, PAIRS, steps=2, progress=progress)
    out, err = capsys.readouterr()
    assert not out and ("2/2" in err) == progress


RECORDS = [{"id": 7, "summary": summary, "document": document} for document, summary in PAIRS]


@pytest.mark.parametrize(
    "table",
    [
        np.array(PAIRS),
        [{"Dialogue": a, "summary": b} for a, b in PAIRS],
        RECORDS,
        pd.DataFrame(RECORDS),
        datasets.Dataset.from_list(RECORDS),
    ],
)
def test_a_table_trains_as_its_pairs_do(summarizer, table):
    expected = rteafor.finetune(deepcopy(summarizer), PAIRS, steps=2, device="cpu")
    assert rteafor.finetune(summarizer, table, steps=2, device="cpu") == expected


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA])
def test_a_missing_cell_is_an_empty_one_and_is_counted(summarizer, missing):
    table = pd.DataFrame([*RECORDS, {"document": "The mill", "summary": missing}], dtype=object)
    expected = rteafor.finetune(deepcopy(summarizer), PAIRS, steps=2, device="cpu")
    with pytest.warns(UserWarning, match="1 of 11 rows"):
        assert rteafor.finetune(summarizer, table, steps=2, device="cpu") == expected
    assert summarizer.summarize(["The mill", missing], min_len=5)[1] == ""


@pytest.mark.parametrize("table", [pd.DataFrame(RECORDS), datasets.Dataset.from_list(RECORDS)])
def test_a_column_is_summarized_and_a_whole_table_is_not(summarizer, table):
    expected = summarizer.summarize([document for document, _ in PAIRS], max_len=8)
    assert summarizer.summarize(table["document"], max_len=8) == expected
    assert summarizer.summarize(np.array(table["document"]), max_len=8) == expected
    for whole in table, pd.DataFrame(RECORDS)[["document"]]:
        with pytest.raises(rteafor.UserError, match="Pick a column"):
            summarizer.summarize(whole)


def test_rouge_worked_by_hand():
    assert rteafor.rouge(["a b c d"], ["a b x"]) == pytest.approx(
        {"rouge1": 400 / 7, "rouge2": 40, "rougeL": 400 / 7, "rougeLsum": 400 / 7}
    )
    several = rteafor.rouge(pd.Series(["a b", "c"]), [["a b", "x"], "c"])
    assert (several["rouge1"], several["best_rouge1"]) == (75, 100)
    with pytest.raises(ValueError, match="2 summaries but 1 references"):
        rteafor.rouge(["a", "b"], ["a"])


def test_rouge_is_what_the_command_scores_with(command, train_flags):
    command(*train_flags, "--min-len", 12, "--out", "run")
    rows = tiny.read_jsonl(Path("run/predictions.jsonl"))
    found = rteafor.rouge(*([row[name] for row in rows] for name in ("prediction", "reference")))
    assert found == json.loads(Path("run/metrics.json").read_bytes())


def test_export_writes_what_the_command_does_and_over_nothing(command, hf_folder):
    command(hf_folder, "theirs", "--to-hf", main=convert_weights.main)
    rteafor.export(rteafor.load(hf_folder), "ours")
    assert tiny.contents(Path("ours")) == tiny.contents(Path("theirs"))
    with pytest.raises(rteafor.UserError):
        rteafor.export(rteafor.load(hf_folder), "ours")


def test_a_gradient_that_is_not_finite_is_an_exception_and_is_not_saved(summarizer, tmp_path):
    def broken(model, batch):
        return {"loss": model.head.weight.sum() * torch.nan}

    with pytest.raises(rteafor.UserError, match="update 1"):
        rteafor.finetune(summarizer, PAIRS, method=broken, precision="fp32")
    with pytest.raises(rteafor.UserError, match="NaN"):
        summarizer.save(tmp_path)
    assert not tiny.contents(tmp_path)


def rising(model, batch, *, step, steps, mask_id, keep, beta):
    now = beta * step / steps
    settings = {"alpha": 0.04, "beta": now, "label_smoothing": 0.1}
    loss = rteafor.paired_forward(model, batch, mask_id=mask_id, keep=keep, **settings)
    return loss._asdict() | {"beta": now}


def test_a_function_is_a_method_and_its_own_figures_reach_the_log(summarizer):
    log = rteafor.finetune(summarizer, PAIRS, method=rising, steps=4, beta=0.8, max_tokens=150)
    assert [line["beta"] for line in log] == pytest.approx([0.2, 0.4, 0.6, 0.8])


def test_a_row_in_the_table_is_a_method_of_the_command(command, train_flags, monkeypatch):
    monkeypatch.setitem(rteafor.METHODS, "Rising", rising)
    err = command(*train_flags, "--method", "Rising", "--beta", 0.6, "--alpha", 1, "--rate", 0).err
    assert "makes no use of --alpha" in err and "makes no use of --rate" in err
    [log] = Path("runs").glob("*-Rising-*/log.jsonl")
    assert [line["beta"] for line in tiny.read_jsonl(log)] == pytest.approx(np.arange(1, 7) / 10)


@pytest.mark.parametrize(
    ("target", "error"),
    [
        ("rteafor.model.Attention.__init__", NameError),
        ("rteafor.model.Layer.feed_forward", RuntimeError),
        ("rteafor.model.Stack.__init__", ValueError),
        ("rteafor.convert_weights.hf_name", NameError),
        ("rteafor.token_mean", ValueError),
    ],
)
def test_a_learners_own_bug_shows_its_traceback(command, train_flags, monkeypatch, target, error):
    def bug(*arguments, **keywords):
        raise error("mine")

    monkeypatch.setattr(target, bug)
    with pytest.raises(error, match="mine"):
        command(*train_flags)


@pytest.mark.parametrize(("chosen", "expected"), [({}, 0.2), ({"beta": 0.9, "span": 4}, 0.9)])
def test_what_was_chosen_beats_a_methods_own_default(summarizer, chosen, expected):
    def mine(model, batch, *, beta=0.2, span=3):
        return {"loss": model.head.weight.sum(), "beta": beta, "span": span}

    [line] = rteafor.finetune(summarizer, PAIRS, method=mine, steps=1, **chosen)
    assert (line["beta"], line["span"]) == pytest.approx((expected, chosen.get("span", 3)))


def test_after_ctrl_c_a_second_call_is_as_a_first(summarizer):
    def interrupted(model, batch):
        rteafor.teacher_forcing(model, batch, label_smoothing=0).loss.backward()
        raise KeyboardInterrupt

    expected = rteafor.finetune(deepcopy(summarizer), PAIRS, steps=2, device="cpu")
    with pytest.raises(KeyboardInterrupt):
        rteafor.finetune(summarizer, PAIRS, method=interrupted, device="cpu")
    assert rteafor.finetune(summarizer, PAIRS, steps=2, device="cpu") == expected


def test_the_callers_random_numbers_are_as_they_left_them(hf_folder):
    torch.manual_seed(7)
    expected = torch.rand(3)
    torch.manual_seed(7)
    for summarizer in rteafor.load(hf_folder), rteafor.untrained(PAIRS):
        rteafor.finetune(summarizer, PAIRS, validation=PAIRS[:2], steps=2, max_len=5)
        summarizer.summarize(["The mill"])
    assert torch.equal(torch.rand(3), expected)


AFTER_THE_LIBRARY = """
import ctypes, rteafor, sys, torch
summarizer = rteafor.load(sys.argv[1])
rteafor.finetune(summarizer, [("The mill shut.", "Mill")], steps=1)
summarizer.summarize(["The mill"], device="cpu")
libc = ctypes.CDLL(None)
libc.sbrk.restype = ctypes.c_void_p
before, block = libc.sbrk(0), bytearray(200_000_000)
del block
print(libc.sbrk(0) - before < 100_000_000, torch.backends.cuda.cudnn_sdp_enabled())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told to keep memory")
def test_the_library_leaves_its_callers_process_as_it_was(script, hf_folders):
    out, err = script("-c", AFTER_THE_LIBRARY, hf_folders["bart"]).communicate()
    assert out.split() == ["True", "True"], err


def test_a_method_may_return_its_loss_alone(summarizer):
    def alone(model, batch, *, label_smoothing):
        return rteafor.teacher_forcing(model, batch, label_smoothing=label_smoothing).loss

    expected = rteafor.finetune(deepcopy(summarizer), PAIRS, method="teacher-forcing", steps=2)
    log = rteafor.finetune(summarizer, PAIRS, method=alone, steps=2)
    assert [line["loss"] for line in log] == [line["loss"] for line in expected]


def test_a_search_that_overflows_is_sent_to_the_precision_of_training(summarizer, monkeypatch):
    monkeypatch.setattr(sizing, "fast_precisions", lambda *_: ["bf16", "fp16", "fp32"])
    summarizer.model.head.bias[5] = 1e5  # float16 ends at 65,504
    with pytest.raises(rteafor.UserError, match="overflowed in fp16. Set `precision` to bf16"):
        rteafor.finetune(summarizer, PAIRS[2:], validation=PAIRS[:2], steps=1, device="cpu")
    rteafor.finetune(summarizer, PAIRS[2:], validation=PAIRS[:2], steps=1, precision="bf16")
