"""What the library and the experiments return, against Transformers with the same model."""

import json
import random

import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers

import rteafor
from experiments import prefixes
from rteafor import convert_weights, data
from rteafor.extras.explain import changes as explain_changes
from rteafor.support.devices import Machine

DOCUMENT, SUMMARY = tiny.pairs(4)[3]


def in_hf(summarizer, folder):
    rteafor.export(summarizer, folder)
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).requires_grad_(False)


def test_a_prefix_is_hfs_decoder_input_ids(summarizer, tmp_path):
    hf, tokenizer, rng = in_hf(summarizer, tmp_path / "hf"), summarizer.tokenizer, random.Random(0)
    documents = [document for document, _ in tiny.pairs(4)]
    prefixes, ended = ["The mill", "", "After a storm, a storm, a storm,", "York"], set()
    for _ in range(8):
        K, penalty, low = rng.randint(2, 4), rng.choice([0.0, 1.0, 2.0]), rng.choice([0, 7])
        ours = {"beam_size": K, "length_penalty": penalty, "min_len": low, "max_len": 18}
        pools = summarizer.pools(documents, prefix=prefixes, precision="fp32", **ours)
        for document, prefix, pool in zip(documents, prefixes, pools, strict=True):
            given = [*tokenizer.bos, *tokenizer.encode(prefix)] if prefix else []
            found = hf.generate(
                torch.tensor([data.encode(tokenizer, document, 64)]),
                decoder_input_ids=torch.tensor([[hf.config.decoder_start_token_id, *given]]),
                **{"num_beams": K, "length_penalty": penalty, "min_length": low, "max_length": 18},
                **{"return_dict_in_generate": True, "output_scores": True},
            )
            assert pool[0].ids == found.sequences[0, 1:].tolist()
            assert pool[0].score == pytest.approx(found.sequences_scores.item(), abs=1e-4)
            ended.add(len(pool[0].ids) < 17)
    assert ended == {True, False}
    assert all(x.startswith("The mill") for x in summarizer.summarize(documents, prefix="The mill"))


def test_p_q_and_the_kl_are_those_of_hfs_logits(summarizer, tmp_path, monkeypatch):
    monkeypatch.setattr(explain_changes, "MOST_WORDS", 1)
    view, hf = rteafor.explain(summarizer, DOCUMENT, SUMMARY), in_hf(summarizer, tmp_path / "hf")
    batcher, given = tiny.batcher(summarizer), len(summarizer.tokenizer.bos)
    source, _, true, labels, _ = batcher.collate([batcher.example(DOCUMENT, SUMMARY)])
    hidden = torch.tensor([False] * given + [x["masked"] == "<mask>" for x in view.tokens])
    views = true, true.masked_fill(hidden, summarizer.mask_id)
    logits = [hf(source, decoder_input_ids=x).logits for x in views]
    assert hidden.any() and len(view.tokens) == labels.size(1) - given

    for i, token in enumerate(view.tokens, given):
        p, q = (x[0, i].double().softmax(-1) for x in logits)
        kl = ((p * (p / q).log()).sum() + (q * (q / p).log()).sum()) / 2
        theirs = p[labels[0, i]], q[labels[0, i]], kl, *p.topk(5)[0], *q.topk(5)[0]
        expected = list(map(float, theirs))
        tops = [chance for name in ("top_p", "top_q") for _, chance in token[name]]
        assert [token["p"], token["q"], token["kl"], *tops] == pytest.approx(expected, abs=1e-5)
    loss = rteafor.rteafor_loss(*logits, labels, label_smoothing=0)
    p, q, kl = torch.tensor([[x["p"], x["q"], x["kl"]] for x in view.tokens]).T
    means = torch.stack([-(p.log() + q.log()).mean() / 2, kl.mean()])
    assert tiny.error(means, torch.stack([loss.nll, loss.kl])) < 1e-5
    assert "".join(x["label"] for x in view.tokens) == SUMMARY.replace(" ", "") + "</s>"
    assert not {"Ġ", "▁"} & set(json.dumps(view.models, ensure_ascii=False))


PAIRS = tiny.pairs(10)


DOCUMENTS = [document for document, _ in PAIRS[:5]]


@pytest.mark.parametrize("penalty", [0.0, 1.0, 2.0])
def test_candidates_are_hfs_returned_sequences_with_their_scores(hf_folder, tmp_path, penalty):
    summarizer = rteafor.load(hf_folder)
    rteafor.export(summarizer, tmp_path / "hf")
    hf = tiny.transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "hf")
    options = {"device": "cpu", "precision": "fp32", "length_penalty": penalty}
    pools = summarizer.candidates(DOCUMENTS, beam_size=3, max_len=12, **options)
    for document, pool in zip(DOCUMENTS, pools, strict=True):
        source = torch.tensor([tiny.data.encode(summarizer.tokenizer, document, 64)])
        found = hf.generate(
            source,
            **{"num_beams": 3, "num_return_sequences": 3, "max_length": 12},
            **{"length_penalty": penalty, "return_dict_in_generate": True, "output_scores": True},
        )
        texts = [summarizer.tokenizer.decode(ids).strip() for ids in found.sequences.tolist()]
        assert [text for text, _ in pool] == texts
        assert [score for _, score in pool] == pytest.approx(found.sequences_scores, abs=1e-4)


def test_a_bare_generate_on_an_exported_run_gives_its_predictions(
    command, hf_folder, pairs_folder, tmp_path
):
    search = "--min-len 25 --max-len 30 --beam-size 3 --length-penalty 0.7 --max-source-len 20"
    flags = f"--steps 2 --precision fp32 --device cpu --out run {search}".split()
    command("--dataset", pairs_folder, "--model", hf_folder, *flags)
    command("run", "exported", "--to-hf", main=convert_weights.main)

    tokenizer = transformers.AutoTokenizer.from_pretrained("exported")
    hf = transformers.AutoModelForSeq2SeqLM.from_pretrained("exported")
    documents = [row["document"] for row in tiny.read_jsonl(pairs_folder / "test.jsonl")]
    inputs = tokenizer(documents, truncation=True, padding=True, return_tensors="pt")
    theirs = tokenizer.batch_decode(hf.generate(**inputs), skip_special_tokens=True)
    ours = [row["prediction"] for row in tiny.read_jsonl(tmp_path / "run/predictions.jsonl")]
    assert [text.replace("<n>", "\n").strip() for text in theirs] == ours
    assert all(ours)


CPU = Machine("cpu", "fp32", decode_batch=3)


def test_the_exposure_figures_equal_whole_forward_passes(hf_folder):
    summarizer, pairs = rteafor.load(hf_folder), tiny.pairs(5)
    tokenizer = summarizer.tokenizer
    expected, batcher, given = [], tiny.batcher(summarizer), len(tokenizer.bos)
    hf = tiny.transformers.AutoModelForSeq2SeqLM.from_pretrained(hf_folder).requires_grad_(False)
    for pair in pairs:
        source, _, true, labels, _ = batcher.collate([batcher.example(*pair)], 1)
        own = true[:, : 1 + given]
        while own.size(1) < true.size(1):
            logits = hf(source, decoder_input_ids=own).logits[:, -1]
            logits[:, tokenizer.eos_id] = -torch.inf
            own = torch.cat([own, logits.argmax(-1, keepdim=True)], dim=1)
        both = {"input_ids": source.repeat(2, 1), "decoder_input_ids": torch.cat([true, own])}
        logits, outputs = hf(**both).logits, hf.model(**both).last_hidden_state
        alike = [F.cosine_similarity(*x) for x in (logits.softmax(-1), outputs)]
        expected.append(torch.stack([*(logits.argmax(-1) == labels), *alike], dim=1)[given:])

    measured = prefixes.Probe(summarizer, pairs, 32, CPU).exposure()
    for found, steps in zip(measured, expected, strict=True):
        assert found == pytest.approx(steps.numpy(), abs=1e-4)
        assert found[0, 2] == pytest.approx(1) and found[-1, 2] < 0.9999
