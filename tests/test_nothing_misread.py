"""Inputs that look like something else get the right result, or a message with the right remedy."""

import gzip
import json
import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import openpyxl
import pages
import pytest
import tiny
import tokenizers
import torch
from openpyxl.worksheet._read_only import ReadOnlyWorksheet
from safetensors.torch import load_file, save_file

import rteafor
from rteafor import UserError
from rteafor.app import cli
from rteafor.app.files import readers
from rteafor.app.files.columns import Columns
from rteafor.app.runs import evaluating
from rteafor.support.tiny import learn_tokenizer

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 557709915\n"


def test_any_search_says_how_many_summaries_were_cut_off(command, hf_folders, pairs_folder):
    summarizer = rteafor.load(hf_folders["bart"])
    with pytest.warns(UserWarning, match="2 of 2 summaries were cut off at `max_len` 6"):
        summarizer.summarize(["The mill", "A storm"], min_len=6, max_len=6)
    flags = "evaluate", "--dataset", pairs_folder, "--max-len", 6, "--model"
    assert "5 of 5 summaries were cut off" in command(*flags, hf_folders["bart"], "--min-len=6").err
    summarizer.model.head.bias[summarizer.tokenizer.eos_id] = 100
    summarizer.save("brief")
    assert "cut off" not in command(*flags, "brief").err


@pytest.fixture
def refusal(command, hf_folders, tmp_path):
    """The message for a copy of a model that `spoil` has changed."""

    def run(spoil, family="bart"):
        spoil(folder := shutil.copytree(hf_folders[family], tmp_path / "model"))
        with pytest.raises(ValueError) as error:
            rteafor.load(folder)
        assert str(error.value) in command(folder, "out", main=cli.convert_main, fails=True).message
        return str(error.value)

    return run


def renamed(folder, name):
    tensors = load_file(folder / "model.safetensors")
    save_file({name(key): x.clone() for key, x in tensors.items()}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    "spoil",
    [
        lambda folder: (folder / "adapter_config.json").write_text("{}"),
        lambda folder: renamed(folder, lambda name: name.replace("q_proj", "q_proj.lora_A")),
    ],
)
def test_an_adapter_is_never_passed_over(refusal, spoil):
    assert "merge_and_unload" in refusal(spoil)


@pytest.mark.parametrize("name", ["model.safetensors", "vocab.json"])
def test_a_pointer_in_place_of_a_models_file(refusal, name):
    assert "git lfs pull" in refusal(lambda folder: (folder / name).write_text(POINTER))


def test_a_vocabulary_that_is_larger_than_the_embedding(refusal):
    larger = learn_tokenizer([f"word{n}x{n * n}" for n in range(3000)], 600)
    assert re.search(
        r"has \d+ ids, and its embedding \d+",
        refusal(partial(tiny.save_tokenizer, larger), "pegasus"),
    )


@pytest.mark.parametrize("kind", ["vocab.txt", "WordPiece", "Metaspace"])
def test_a_bart_with_another_tokenizer(refusal, kind):
    def spoil(folder):
        vocab = json.loads((folder / "vocab.json").read_bytes())
        for name in "vocab.json", "merges.txt":
            (folder / name).unlink()
        if kind == "vocab.txt":  # as Chinese ones have
            return (folder / kind).write_text("[PAD]\n[UNK]\n")
        other = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocab, unk_token="<unk>"))
        if kind == "Metaspace":  # as Korean ones have
            other = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
            other.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
        other.save(str(folder / "tokenizer.json"))

    assert "BART's byte-level BPE or PEGASUS's SentencePiece" in refusal(spoil)


@pytest.mark.parametrize(
    "name",
    [
        "_orig_mod.{}".format,
        "module.{}".format,
        "model.{}".format,
        "net.module._orig_mod.{}".format,
        lambda name: name.replace("decoder.layers", "decoder._orig_mod.layers"),
    ],
)
def test_tensors_that_a_wrapper_has_renamed_load(hf_folder, tmp_path, name):
    ours = rteafor.load(renamed(shutil.copytree(hf_folder, tmp_path / "model"), name)).model
    expected = rteafor.load(hf_folder).model.state_dict()
    assert all(torch.equal(x, expected[key]) for key, x in ours.state_dict().items())


@pytest.mark.parametrize("marks", ["<S> {} . </S>", "<t> {} . </t>", "{} . <q>", "{} [X_SEP]"])
def test_the_marks_between_sentences_are_not_words(marks):
    assert set(rteafor.rouge([marks.format("a b")], [marks.format("c d")]).values()) == {0}
    assert set(rteafor.rouge([marks.format("a b")], ["a b"]).values()) == {100}


@pytest.mark.parametrize("dataset", [".", "train.txt"])
def test_json_lines_in_a_txt_file(command, train_flags, dataset):
    tiny.write_jsonl(Path("train.txt"), list(map(tiny.record, range(30))))
    assert "rename it to .jsonl" in command(*train_flags, "--dataset", dataset, fails=True).message


def test_a_pointer_in_place_of_the_data(command, train_flags):
    Path("pairs.parquet").write_text(POINTER)
    assert "git lfs pull" in command(*train_flags, "--dataset=pairs.parquet", fails=True).message


def test_the_docs_check_against_published_scores_searches_as_they_were_made(tmp_path):
    """fairseq's command for XSum has a beam of 6 and lengths of 10 to 60, without two tokens."""
    page = pages.read("docs/experiments.md")
    line = re.search(r"evaluate (--dataset xsum.*bart-large-xsum.*)", page)
    rteafor.untrained(tiny.pairs(4)).save(tmp_path)
    typed = cli.parse("evaluate", shlex.split(line[1])) | {"model": str(tmp_path)}
    search = evaluating.load_searcher("evaluate", typed).summarizer.search
    assert (search.beam_size, search.min_len, search.max_len) == (6, 11, 62)
    assert (search.max_source_len, search.length_penalty, search.no_repeat_ngram) == (1024, 1, 3)


def test_half_a_character_and_no_rows_at_all(hf_folder):
    summarizer = rteafor.load(hf_folder)
    halved, replaced = summarizer.summarize(["a \ud83d b", "a \ufffd b"], min_len=8, max_len=8)
    assert halved == replaced
    assert len(rteafor.finetune(summarizer, [("a \ud83d", "b \udc00")], steps=1)) == 1
    assert summarizer.summarize([]) == [] and summarizer.summarize([" "]) == [""]


@pytest.mark.parametrize("sheet", [0, 1])
@pytest.mark.parametrize("cell", ["XFD1000", "H1048576"])
def test_a_format_in_a_far_cell_makes_no_cells(tmp_path, monkeypatch, sheet, cell):
    book, made = openpyxl.Workbook(), []
    book.create_sheet()
    for row in ["text", "summary"], ["a b", "c"]:
        book.active.append(row)
    book.worksheets[sheet][cell].font = openpyxl.styles.Font(bold=True)
    book.save(tmp_path / "a.xlsx")

    cells = ReadOnlyWorksheet._get_row
    monkeypatch.setattr(
        ReadOnlyWorksheet, "_get_row", lambda *x, **y: made.append(cells(*x, **y)) or made[-1]
    )
    assert readers.read(tmp_path / "a.xlsx", Columns()) == [("1", "a b", ("c",))]
    assert 4 <= sum(map(len, made)) < 20_000  # one row to the last column, and no more


@pytest.mark.parametrize("name", ["a.json.gz", "a.jsonl.gz", "a.csv.gz"])
def test_a_file_that_unpacks_a_thousandfold_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(gzip.compress(b" " * 10_000_000) * 260)
    with pytest.raises(UserError, match="over 100 times its size"):
        readers.read(tmp_path / name, Columns())


def test_a_trainers_folder_is_answered_with_its_checkpoint(command, train_flags, hf_folders):
    shutil.copytree(hf_folders["bart"], "trainer/checkpoint-500")
    message = command(*train_flags, "--model", "trainer", fails=True).message
    assert message.endswith(f"Name {Path('trainer/checkpoint-500')}.")
