"""Against Hugging Face and published scores, on real vocabularies, weights and articles."""

import json

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

import rteafor
from rteafor import convert_weights, data
from rteafor.convert_weights import load_config, load_search
from rteafor.support.files import locate
from rteafor.support.tokenizer import load_tokenizer

BASE, CNN = "facebook/bart-base", "facebook/bart-large-cnn"
SENTENCES = [
    (
        "Heavy rain closed the old bridge on Monday, and the ferry will run all week.",
        "Bridge shut.",
    ),
    ("The library reopens.", "The town library reopens after a year of repairs."),
]


@pytest.fixture(scope="module")
def texts(real_data):
    files = [*real_data.glob("xsum/*.jsonl"), *real_data.glob("cnndm/*.jsonl")]
    rows = [row for file in files for row in tiny.read_jsonl(file)]
    assert rows
    return [row[column] for row in rows for column in ("document", "summary")]


def assert_equal_ids(ours, theirs, texts):
    for max_len in 64, 512, 100_000:
        expected = theirs(texts, truncation=True, max_length=max_len).input_ids
        assert [data.encode(ours, text, max_len) for text in texts] == expected


def test_pegasus_token_ids(real_data, texts):
    folder = real_data / "pegasus-xsum"
    ours = load_tokenizer(folder, "pegasus")
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert_equal_ids(ours, theirs, [text.strip() for text in texts[::5]])  # HF spells a final space
    assert ours.encode("One.<n>Two.").count(106) == 1
    assert ours.decode(ours.encode("One.<n>Two.")) == "One.\nTwo."


def test_pegasus_settings(real_data):
    folder = real_data / "pegasus-xsum"
    config = load_config(folder)
    assert (config.activation, config.scale_embedding, config.start_id) == ("relu", True, 0)
    search, unsupported = load_search(folder, config)
    assert not unsupported
    assert (search.beam_size, search.max_len, search.length_penalty) == (8, 64, 0.6)


@pytest.mark.long
def test_the_published_scores_of_topic_convs2s(command, real_data):
    files = [real_data / f"scored/xsum.{name}.txt" for name in ("topic-convs2s", "references")]
    scores = json.loads(command("score", *files, "--json").out)
    ours = [scores[name] for name in ("rouge1", "rouge2", "rougeL")]
    assert ours == pytest.approx([31.89, 11.54, 25.75], abs=0.4)


@pytest.mark.hub
def test_bart_token_ids(texts):
    theirs = transformers.AutoTokenizer.from_pretrained(BASE)
    assert_equal_ids(rteafor.load(BASE).tokenizer, theirs, texts)


@pytest.mark.hub
@torch.no_grad()
def test_bart_base_logits():
    model, tokenizer, *_ = vars(rteafor.load(BASE)).values()
    batcher = data.Batcher(tokenizer, model.config.start_id, 512, 64, max_tokens=10_000)
    batch = batcher.collate([batcher.example(*pair) for pair in SENTENCES], 1)
    hf = transformers.AutoModelForSeq2SeqLM.from_pretrained(BASE)
    expected = hf(batch.source, batch.source_mask.long(), batch.prefix).logits
    logits = model(batch.source, batch.source_mask, batch.prefix[:, None])[:, 0]
    assert (logits - expected)[batch.labels != -100].abs().max() < 1e-4


@pytest.mark.hub
def test_bart_base_there_and_back(command):
    command(BASE, "ours", main=convert_weights.main)
    command("ours", "back", "--to-hf", main=convert_weights.main)
    original, returned = (
        load_file(locate(BASE) / "model.safetensors"),
        load_file("back/model.safetensors"),
    )
    assert all(torch.equal(returned[f"model.{name}"], x) for name, x in original.items())
    assert len(returned) == len(original) + 1 and not returned["final_logits_bias"].any()


@pytest.mark.slow
def test_bart_large_cnn_summaries_word_for_word(command, real_data, tmp_path):
    articles = real_data / "cnndm/test.jsonl"
    flags = ["--limit", 20, "--out", "run", "--device", "cpu", "--precision", "fp32"]
    command("evaluate", "--dataset", articles, "--model", CNN, *flags)
    ours = [row["prediction"] for row in tiny.read_jsonl(tmp_path / "run/predictions.jsonl")]

    tokenizer = transformers.AutoTokenizer.from_pretrained(CNN)
    hf = transformers.AutoModelForSeq2SeqLM.from_pretrained(CNN)
    for row, summary in zip(tiny.read_jsonl(articles)[:20], ours, strict=True):
        inputs = tokenizer(row["document"], truncation=True, max_length=1024, return_tensors="pt")
        assert (
            tokenizer.decode(hf.generate(**inputs)[0], skip_special_tokens=True).strip() == summary
        )
