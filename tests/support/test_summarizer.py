"""What a summarizer says of odd inputs and of faulty outputs."""

import csv
import gc
from copy import deepcopy
from pathlib import Path

import pytest
import tiny
import torch

import rteafor
from rteafor import UserError
from rteafor.support import search_copy
from rteafor.support.devices import Machine


@pytest.fixture
def summarizer(hf_folders):
    return rteafor.load(hf_folders["bart"])


def test_a_model_that_has_diverged_gives_an_error_and_no_empty_summaries(summarizer):
    summarizer.model.decoder.layers[0].up.weight.data[0, 0] = torch.nan
    with pytest.raises(rteafor.UserError, match="lower `lr`"):
        summarizer.summarize(["The mill"])


@pytest.mark.parametrize(("weight", "remedy"), [(torch.nan, "lower `lr`"), (1e6, "to bf16")])
def test_fp16_is_blamed_only_if_the_weights_are_finite(summarizer, weight, remedy):
    summarizer.model.decoder.layers[0].up.weight.data[0] = weight
    machine = Machine("cpu", "bf16", decode_batch=1, search_precision="fp16")
    with pytest.raises(rteafor.UserError, match=remedy):
        list(summarizer.search_batches({0: [0, 7, 2]}, summarizer.search, machine))


def test_any_search_says_how_many_summaries_were_cut_off(command, hf_folders, pairs_folder):
    summarizer = rteafor.load(hf_folders["bart"])
    with pytest.warns(UserWarning, match="2 of 2 summaries were cut off at `max_len` 6"):
        summarizer.summarize(["The mill", "A storm"], min_len=6, max_len=6)
    flags = "evaluate", "--dataset", pairs_folder, "--max-len", 6, "--model"
    assert "5 of 5 summaries were cut off" in command(*flags, hf_folders["bart"], "--min-len=6").err
    summarizer.model.head.bias[summarizer.tokenizer.eos_id] = 100
    summarizer.save("brief")
    assert "cut off" not in command(*flags, "brief").err


def test_half_a_character_and_no_rows_at_all(hf_folder):
    summarizer = rteafor.load(hf_folder)
    halved, replaced = summarizer.summarize(["a \ud83d b", "a \ufffd b"], min_len=8, max_len=8)
    assert halved == replaced
    assert len(rteafor.finetune(summarizer, [("a \ud83d", "b \udc00")], steps=1)) == 1
    assert summarizer.summarize([]) == [] and summarizer.summarize([" "]) == [""]


def test_summaries_that_are_empty_or_begin_with_a_second_bos_are_counted(
    command, hf_folders, pairs_folder
):
    summarizer = rteafor.load(hf_folders["bart"])
    summarizer.model.head.bias[summarizer.tokenizer.bos] = 100
    summarizer.save("stuck")
    flags = "evaluate", "--dataset", pairs_folder, "--no-repeat-ngram", 0, "--max-len", 9
    err = command(*flags, "--model", "stuck").err
    assert "5 of 5 summaries begin with a second <s>" in err and "5 of 5 summaries came out" in err
    assert "<s>" not in command(*flags, "--model", hf_folders["bart"]).err


def test_summaries_that_are_all_the_same_are_remarked(command, hf_folders):
    summarizer = rteafor.load(hf_folders["bart"])
    summarizer.model.head.bias[99] = 100
    summarizer.save("stuck")
    rows = tiny.write_jsonl(Path("rows.jsonl"), map(tiny.record, range(25)))
    flags = "summarize", "--model", "stuck", rows, "--max-len", 5, "--no-repeat-ngram", 0
    assert "25 of 25 summaries are the same text" in command(*flags).err


ROWS = [tiny.record(number) for number in range(30)]


def write_csv(name, rows):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return name


@pytest.mark.parametrize("side", ["document", "summary"])
@pytest.mark.parametrize("word", ["дождь", "był", "雨"])
def test_text_that_the_vocabulary_cannot_spell_is_refused(
    command, train_flags, hf_folders, side, word
):
    rows = [row | {side: f"{row[side]} {word} {word} {word}"} for row in ROWS]
    rows = [row | {"document": f"{row['document']} {row['document']}"} for row in rows]
    flags = *train_flags, "--dataset", write_csv("a.csv", rows), "--steps", 1
    refused = command(*flags, "--model", hf_folders["pegasus"], fails=True)
    assert "over the limit of 5%" in refused.message and "bart-base" in refused.message
    assert "lacks" not in command(*flags).err
    with pytest.raises(UserError, match="vocabulary lacks"):
        rteafor.finetune(rteafor.load(hf_folders["pegasus"]), rows, steps=1)


def test_a_few_lost_letters_are_counted(hf_folders):
    summarizer = rteafor.load(hf_folders["pegasus"])
    rows = [*ROWS, {"document": "The mill was rebuilt.", "summary": "The € mill"}]
    with pytest.warns(UserWarning, match=r"1 of \d+ words in 31 summaries .* '€'"):
        rteafor.finetune(summarizer, rows, steps=1)
    with pytest.warns(UserWarning, match="1 of 2 words in 1 documents"):
        summarizer.summarize(["The дождь"], max_len=4)


def finetuned(summarizer):
    rteafor.finetune(summarizer, tiny.pairs(4), steps=2, lr=0.01, max_len=6)


def scaled(summarizer):
    summarizer.model.decoder.layers[0].up.weight.data.mul_(1.5)  # torch counts no change here


def swapped(summarizer):
    weight = summarizer.model.decoder.layers[0].self_attention.value.weight.data
    weight[:, :256] = weight[:, :256].flip(1)


def replaced(summarizer):
    summarizer.model.decoder.layers[0].up = torch.nn.Linear(512, 1024)


def hooked(summarizer):
    summarizer.model.head.register_forward_hook(lambda *x: 2 * x[-1])


@pytest.fixture
def wide():
    """Its matrices are packed for the search, so its copy shares nothing with them."""
    torch.manual_seed(0)
    summarizer = rteafor.untrained(tiny.pairs(4), width=512, depth=1)
    for weight in summarizer.model.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    return summarizer


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("change", [finetuned, scaled, swapped, replaced, hooked])
def test_the_copy_for_the_search_is_kept_and_is_never_stale(wide, change, precision):
    def found(summarizer, precision=precision):
        return summarizer.candidates(["The mill"], max_len=4, precision=precision, device="cpu")

    other = found(wide, "fp16")
    before = found(wide)
    kept = search_copy.KEPT[wide.model]
    assert found(wide) == before != other and search_copy.KEPT[wide.model] is kept
    change(wide)
    assert found(wide) == found(deepcopy(wide)) != before


def test_the_copy_is_dropped_for_training_and_with_its_model():
    def method(model, batch):
        held.append(len(search_copy.KEPT))
        return rteafor.teacher_forcing(model, batch, label_smoothing=0)

    summarizer, held = rteafor.untrained(tiny.pairs(4), width=8, depth=1), []
    summarizer.summarize(["The mill"], max_len=4)
    settings = {"steps": 2, "save_every": 1, "max_target_len": 4, "method": method}
    rteafor.finetune(summarizer, tiny.pairs(4)[1:], validation=tiny.pairs(1), **settings)
    assert held == [0, 0] and len(search_copy.KEPT) == 1
    del summarizer
    gc.collect()
    assert not search_copy.KEPT
