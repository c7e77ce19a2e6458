"""Tiny random Hugging Face models, and small inputs for them. Nothing is downloaded."""

import json
from functools import cache, partial
from pathlib import Path

import news
import openpyxl
import tokenizers
import torch
import transformers

import rteafor
from rteafor import beam, data
from rteafor.extras import ablations, demo
from rteafor.support import devices, methods, settings
from rteafor.support.leakage import TrainingData

ROOT = Path(__file__).parent.parent
FAMILIES = ["bart", "pegasus"]
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@cache
def news_rows():
    return news.rows(1000)


def record(number):
    """A pair of the news, cut so that lengths vary."""
    row = news_rows()[number]
    document, summary = row.document.split(), row.summary.split()
    return {
        "id": f"{number:03}",
        "document": " ".join(document[: 8 + 7 * number % 23]),
        "summary": " ".join(summary[: 3 + 5 * number % 9]),
    }


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_xlsx(path, *sheets):
    book = openpyxl.Workbook(write_only=True)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(path)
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
    rows = [(row.document, row.summary) for row in news_rows()[:200]]
    if family == "bart":
        bpe = tokenizers.ByteLevelBPETokenizer()
        texts = [text for row in rows for text in row]
        bpe.train_from_iterator(texts, 500, special_tokens=["<s>", "<pad>", "</s>", "<unk>"])
        bpe.save_model(str(folder))
        vocab = bpe.get_vocab() | {"<mask>": bpe.get_vocab_size()}  # last, as in the real one
        (folder / "vocab.json").write_text(json.dumps(vocab))
        vocab_size = len(vocab)
    else:
        untrained = demo.untrained(rows, seed=0)
        save_tokenizer(untrained.tokenizer, folder)
        vocab_size = untrained.model.config.vocab_size
    hf_model(family, vocab_size).save_pretrained(folder)
    edit_json(folder / "generation_config.json", num_beams=4, no_repeat_ngram_size=3)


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
    """HF's `generate` under our settings, in the form that best_ids returns."""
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


def pairs(count):
    return [(record(row)["document"], record(row)["summary"]) for row in range(count)]


def batcher(summarizer, max_tokens=10_000, rank=0, world_size=1):
    model, tokenizer = summarizer.model, summarizer.tokenizer
    return data.Batcher(tokenizer, model.config.start_id, 64, 32, max_tokens, rank, world_size)


def micro_batches(summarizer, rows, max_tokens):
    cutter = batcher(summarizer, max_tokens)
    return cutter.micro_batches([cutter.example(*pair) for pair in pairs(rows)])


def method(beta):
    settings = {"mask_id": 3, "keep": [0, 1], "alpha": 0.5, "label_smoothing": 0.1}
    return partial(rteafor.paired_forward, beta=beta, **settings)


def without_dropout(model):
    model.config.dropout = model.config.attention_dropout = model.config.activation_dropout = 0
    return model


def trainer(summarizer, rows=8, device="cpu", precision="fp32", max_tokens=150, **chosen):
    """With beta 1, no mask depends on the device or on the cut into micro-batches."""
    chosen = {"steps": 3, "batch_size": 4, "beta": 1, "alpha": 0.5, "lr": 1e-3} | chosen
    recipe, search = rteafor.make_recipe(summarizer.model.config, {"max_target_len": 32}, chosen)
    where = settings.pick(["rank", "world_size"], chosen)
    machine = devices.Machine(device, precision, max_tokens, 8, **where)
    data = TrainingData(pairs(rows), [], set())
    return rteafor.Trainer(summarizer, data, recipe, search, machine)


def updates(trainer):
    recipe = trainer.recipe
    steps = range(1, recipe.steps + 1)
    return list(trainer.batcher.updates(trainer.data.pairs, recipe.batch_size, recipe.seed, steps))


def best_ids(model, source, mask, search):
    return [pool[0].ids for pool in beam.beam_search(model, source, mask, search)]


def save_tokenizer(tokenizer, folder):
    for name, content in tokenizer.files().items():
        (folder / name).write_bytes(content)


def folder_of(result):
    """The run that a command says it has saved."""
    return Path(result.out.rpartition("Saved in ")[2].strip())


def contents(folder):
    """Every file under a folder, as bytes by relative path. The lock is not a result."""
    files = [file for file in folder.rglob("*") if file.is_file() and file.name != ".lock"]
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def hf_config(folder):
    return transformers.AutoConfig.from_pretrained(folder)


def variant_method(summarizer, typed):
    method = rteafor.METHODS[typed.get("method", "rteafor")]
    recipe = rteafor.Recipe(method=method, beta=typed.get("beta", rteafor.BETA))
    return ablations.method_for(recipe, ablations.variant_of(typed, method), summarizer)


def method_of(summarizer, **typed):
    """The method that these flags ask for, as the loop gets it."""
    method = variant_method(summarizer, typed)
    known = (
        vars(rteafor.Recipe()) | typed | {"mask_id": summarizer.mask_id, "keep": summarizer.keep}
    )
    return partial(method, **settings.pick(methods.arguments(method), known))
