"""--model tiny, and the headlines that it is made for."""

import shutil
import tarfile
from pathlib import Path
from urllib.error import URLError

import pytest
import tiny
import torch

import rteafor
from rteafor import convert_weights
from rteafor.extras import headlines
from rteafor.extras.tiny import sample_texts
from rteafor.support.flags import read_flags
from rteafor.support.tokenizer import PegasusTokenizer

PAIRS = tiny.pairs(10)


@pytest.fixture
def flags(pairs_folder):
    words = "--model tiny --steps 6 --batch-size 4 --max-len 9 --device cpu"
    return ["--dataset", pairs_folder, *words.split()]


def test_the_command_starts_from_what_untrained_makes(command, flags):
    command(*flags, "--seed", 3, "--out", "run")
    summarizer = rteafor.untrained(PAIRS, seed=3)
    log = rteafor.finetune(summarizer, PAIRS, steps=6, batch_size=4, seed=3, device="cpu")
    theirs = tiny.read_jsonl(Path("run/log.jsonl"))
    assert [line["loss"] for line in log] == [line["loss"] for line in theirs]
    assert log[0]["lr"] > 1e-3 and log[-1]["loss"] < log[0]["loss"]


def test_its_vocabulary_comes_from_the_training_split_alone(command, flags, pairs_folder):
    other = shutil.copytree(pairs_folder, "other")
    for split in "validation", "test":
        tiny.write_jsonl(
            Path(other, f"{split}.jsonl"), [{"text": f"qq zz {split} " * 50, "summary": "qq"}]
        )
    command(*flags, "--out", "a")
    command(*flags, "--out", "b", "--dataset", other)
    assert Path("a/model/spiece.model").read_bytes() == Path("b/model/spiece.model").read_bytes()


@pytest.mark.parametrize("pair", [("a", "b"), ("雨が橋を閉じた", "橋 閉鎖"), ("x" * 9000, "y\nz")])
@pytest.mark.parametrize("size", [1, 4000])
def test_too_little_text_gives_a_smaller_vocabulary(pair, size):
    tokenizer = rteafor.untrained([pair], vocab_size=size).tokenizer
    assert tokenizer.size < 200 and tokenizer.decode(tokenizer.encode(pair[0])) == pair[0]


def test_its_size_is_chosen_by_keywords():
    summarizer = rteafor.untrained(tiny.pairs(500), vocab_size=90, width=24, depth=3)
    model = summarizer.model
    assert model.head.weight.shape == (90 + 103, 24)
    assert len(model.encoder.layers) == len(model.decoder.layers) == 3
    with pytest.raises(ValueError, match="multiple of 4"):
        rteafor.untrained(PAIRS, width=30)


def test_its_positions_fit_the_lengths_in_force(command, flags):
    long = [{"text": f"{row} " + "a b " * 900, "summary": "a"} for row in range(4)]
    tiny.write_jsonl(Path("long.jsonl"), long)
    err = command(
        *flags, "--dataset=long.jsonl", "--max-source-len=1500", "--steps=1", "--out=a"
    ).err
    assert "lowered" not in err and rteafor.load("a").model.config.max_positions == 1500


def test_it_resumes_exports_and_serves(command, stopped, flags):
    command(*flags, "--out", "whole")
    stopped(3, *flags, "--out", "run")
    assert "Continuing from update 3" in command(*flags, "--out", "run").err
    assert tiny.contents(Path("run/model")) == tiny.contents(Path("whole/model"))

    command("run", "hf", "--to-hf", main=convert_weights.main)
    hf = tiny.transformers.AutoTokenizer.from_pretrained("hf")
    model = tiny.transformers.AutoModelForSeq2SeqLM.from_pretrained("hf")
    ids = model.generate(**hf(PAIRS[0][0], return_tensors="pt"))[0]
    Path("a.txt").write_text(PAIRS[0][0])
    served = command("summarize", "--model", "run", "a.txt", "--precision", "fp32").out
    assert served.strip() == hf.decode(ids, skip_special_tokens=True).strip()
    assert "Train it" in command("summarize", "--model", "tiny", "a.txt", fails=True).message


def test_the_headlines_bring_a_model_and_lengths_and_another_model_keeps_its_rate(hf_folders):
    typed = read_flags(["--dataset", "Headlines"], rteafor.Recipe, rteafor.METHODS)[1]
    options, recipe, search, _ = rteafor.read_settings(typed)
    assert (options.model, recipe.max_source_len, search.max_len) == ("tiny", 48, 32)
    other = rteafor.read_settings(typed | {"model": str(hf_folders["bart"])})[1]
    assert (other.lr, other.max_source_len) == (3e-5, 48)


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """Where the archive is looked for. There is no connection."""

    def offline(*_, **__):
        raise URLError("no connection")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    (tmp_path / "torch/hub").mkdir(parents=True)
    return tmp_path / "torch/hub/reuters21578.tar.gz"


def test_offline_the_message_says_where_to_put_the_file(command, archive):
    assert command("--dataset", "headlines", fails=True).message.endswith(f"as {archive}")
    archive.write_bytes(b"<html>Not found</html>")
    assert "Delete it" in command("--dataset", "headlines", fails=True).message


def test_the_download_is_made_once_and_held_to_its_checksum(archive, monkeypatch):
    calls = []

    def download(url, path, hash_prefix):
        calls.append((url, hash_prefix))
        Path(path).touch()

    monkeypatch.setattr(torch.hub, "download_url_to_file", download)
    assert headlines.archive() == headlines.archive() == archive
    assert calls == [(headlines.URL, headlines.SHA256)]


def test_which_stories_become_rows(archive, monkeypatch):
    stories = [  # model-written
        ("2-APR", "MILL &lt;MIL> SHUTS", "The mill\nshut &amp; sold up.\n    More follows.\n"),
        ("3-MAR", "BRIDGE OPENS", "A bridge opened.\n    It is long.\n"),
        ("4-MAR", "Bridge opens", "This repeats a title.\n"),
        ("5-MAR", "REPEATS A LEAD", "A bridge opened.\n"),
        ("6-MAR", "MILL 1ST QTR", "Shr 5 cts vs 4 cts.\n    Net 9 vs 8\n"),
        ("7-MAR", "NO BODY", ""),
        ("1-JUN", "FERRY RUNS", "The ferry ran.\n"),
    ]
    sgml = '<REUTERS A="B" NEWID="{}"><DATE> {}-1987 9:00</DATE><TITLE>{}</TITLE><BODY>{}</BODY>'
    text = "".join(sgml.format(n, *story) + "</REUTERS>\n" for n, story in enumerate(stories, 1))
    (file := archive.with_name("reut2-000.sgm")).write_bytes(text.encode() + b"\xfc")
    with tarfile.open(archive, "w:gz") as files:
        files.add(file, file.name)
    for name, count in {"STORIES": 7, "VALIDATION": 1, "TEST": 1}.items():
        monkeypatch.setattr(headlines, name, count)
    assert {
        split: [(*row[:2], row.summary) for row in rows]
        for split, rows in headlines.corpus().items()
    } == {
        "train": [("2", "a bridge opened.", "bridge opens")],
        "validation": [("1", "the mill shut & sold up.", "mill shuts")],
        "test": [("7", "the ferry ran.", "ferry runs")],
    }


@pytest.mark.long
def test_the_real_headlines(command, real_data, archive):
    shutil.copy(real_data / "reuters" / archive.name, archive)
    splits = headlines.corpus()
    assert list(map(len, splits.values())) == [12_874, 500, 1500]
    rows = [row for split in splits.values() for row in split]
    assert len({row.document for row in rows}) == len({row.summary for row in rows}) == len(rows)
    out = command("--dataset", "headlines", "--steps", 2, "--limit", 20, "--out", "run").out
    assert out.count("summary:") == 3 and "the first twelve words" in out
    assert isinstance(rteafor.load("run").tokenizer, PegasusTokenizer)


@pytest.mark.parametrize("count", [15_000, 15_001, 30_000, 50_000])
def test_the_vocabulary_sees_both_sides_of_any_number_of_pairs(count):
    texts = sample_texts([("document", "summary")] * count)
    assert 7000 < texts.count("summary") == texts.count("document") <= 15_000
