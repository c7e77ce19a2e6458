"""Tiny random Hugging Face models, and small inputs for them. Nothing is downloaded."""

import json
from functools import cache

import tokenizers
import torch
import transformers

from app import demo

FAMILIES = ["bart", "pegasus"]
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@cache
def demo_rows():
    return demo.corpus()["train"]


def record(number):
    """A pair from the demo corpus, cut so that lengths vary."""
    row = demo_rows()[number]
    document, summary = row.document.decode().split(), row.summary.decode().split()
    return {
        "id": f"{number:03}",
        "document": " ".join(document[: 8 + 7 * number % 23]),
        "summary": " ".join(summary[: 3 + 5 * number % 9]),
    }


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def hf_model(family, vocab_size=40, seed=0, **changes):
    """At HF's own initialization a wrong GELU or a lost bias would go unseen, so this is wilder."""
    torch.manual_seed(seed)
    settings = {
        "vocab_size": vocab_size,
        "d_model": 24,
        "max_position_embeddings": 64,
        "encoder_layers": 2,
        "decoder_layers": 3,
        "encoder_attention_heads": 3,
        "decoder_attention_heads": 3,
        "encoder_ffn_dim": 40,
        "decoder_ffn_dim": 40,
        "attention_dropout": 0.1,
        "activation_dropout": 0.1,
        "init_std": 0.2,
    }
    if family == "pegasus":
        settings |= {"activation_function": "relu", "scale_embedding": True}
    config = transformers.AutoConfig.for_model(family, **settings | changes)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
        model.model.shared.weight[config.pad_token_id].normal_(std=0.2)  # as in real checkpoints
        model.final_logits_bias.normal_(std=0.2)
        model.final_logits_bias[0, config.eos_token_id] = 2.0  # so that many summaries end early
    return model


def write_hf_folder(family, folder):
    rows = demo_rows()[:200]
    if family == "bart":
        bpe = tokenizers.ByteLevelBPETokenizer()
        texts = [text.decode() for row in rows for text in (row.document, row.summary)]
        bpe.train_from_iterator(texts, 500, special_tokens=["<s>", "<pad>", "</s>", "<unk>"])
        bpe.save_model(str(folder))
        vocab = bpe.get_vocab() | {"<mask>": bpe.get_vocab_size()}  # last, as in the real one
        (folder / "vocab.json").write_text(json.dumps(vocab))
        vocab_size = len(vocab)
    else:
        model, tokenizer, _ = demo.untrained(rows, seed=0)
        tokenizer.save(folder)
        vocab_size = model.config.vocab_size
    hf_model(family, vocab_size).save_pretrained(folder)


def padded(config, lengths, seed=0, value=None):
    """Random rows that end in EOS, and their mask."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(4, config.vocab_size, (len(lengths), max(lengths)), generator=generator)
    last = torch.tensor(lengths)[:, None] - 1
    positions = torch.arange(max(lengths))
    ids[positions == last] = config.eos_token_id
    mask = positions <= last
    return ids.masked_fill(~mask, config.pad_token_id if value is None else value), mask


def hf_search(hf, source, mask, search):
    """HF's `generate` under our settings, in the form that beam_search returns."""
    found = hf.generate(
        input_ids=source,
        attention_mask=mask.long(),
        do_sample=False,
        num_beams=search.beam_size,
        min_length=search.min_len,
        max_length=search.max_len,
        length_penalty=search.length_penalty,
        no_repeat_ngram_size=search.no_repeat_ngram,
        early_stopping=search.early_stopping,
        forced_bos_token_id=search.forced_bos,
        forced_eos_token_id=search.forced_eos,
    )
    eos = hf.config.eos_token_id
    return [row[: row.index(eos) + 1] if eos in row else row for row in found[:, 1:].tolist()]


def error(ours, theirs):
    """The largest difference, as a share of the reference's scale."""
    return ((ours - theirs).abs().max() / theirs.abs().max()).item()


def flat_gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
