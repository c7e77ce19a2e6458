"""Each contestant loads its model and returns its job, a function of the batch size.

Ours ignore the batch size and take the product's own default. The peers are imported where they
are used, so that no contestant pays for another's start-up or memory.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

import rteafor
from rteafor import data
from rteafor.beam import beam_search
from rteafor.convert_weights import config_to_hf
from rteafor.support.devices import DTYPES, release_memory
from rteafor.support.files import locate
from rteafor.support.hf_search import search_to_hf
from rteafor.support.leakage import TrainingData
from rteafor.support.search_copy import for_search
from rteafor.support.tokenizer import BartTokenizer, Tokenizer

from .workload import RANDOM, Workload

Ids = list[list[int]]  # of some documents, or of their summaries
Job = Callable[[int], Ids | None]


def load_hf(work: Workload, dtype: torch.dtype) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kind: Any = transformers.AutoModelForSeq2SeqLM
    if work.model in RANDOM:
        model = kind.from_config(transformers.AutoConfig.for_model(**config_to_hf(work.config)))
    else:
        model = kind.from_pretrained(locate(work.model))
    return model.to(work.machine.device, dtype).eval()


# ---- Training. All share our loop, loss and optimizer, so only the forward pass differs. ---------


def trainer_for(
    work: Workload, method: rteafor.Method
) -> tuple[rteafor.Trainer, list[list[data.Example]]]:
    """And the examples of each update."""
    recipe = replace(work.recipe, method=method)
    size = recipe.batch_size
    trainer = rteafor.Trainer(
        work.load(), TrainingData(work.pairs, [], set()), recipe, work.search, work.machine
    )
    examples = sorted((trainer.batcher.example(*x) for x in work.pairs), key=lambda x: -len(x[0]))
    return trainer, [examples[start : start + size] for start in range(0, len(examples), size)]


def our_training(work: Workload, method: rteafor.Method) -> Job:
    trainer, updates = trainer_for(work, method)

    def job(_: int) -> None:
        for examples in updates:
            trainer.train_step(data.Update(2, 0, trainer.batcher.micro_batches(examples)))
            release_memory(work.machine.device)  # it costs time, so the peers are spared it

    return job


def hf_training(work: Workload) -> Job:
    def method(model: Any, batch: data.Batch, *, mask_id: int, keep: list[int]) -> rteafor.Loss:
        """Both views go through HF's model in one call, as R-Drop does it."""
        views = torch.cat([batch.prefix, rteafor.mask_tokens(batch.prefix, mask_id, keep=keep)])
        source = batch.source.repeat(2, 1)
        mask = batch.source_mask.repeat(2, 1)
        clean, masked = model(source, mask, views, use_cache=False).logits.chunk(2)
        return rteafor.rteafor_loss(clean, masked, batch.labels, check=False)

    work = replace(work, machine=replace(work.machine, compile=False))
    trainer, updates = trainer_for(work, method)
    trainer.model = trainer.summarizer.model = load_hf(work, torch.float32)
    trainer.optimizer = rteafor.make_optimizer(trainer.model, work.recipe.weight_decay)

    def job(size: int) -> None:
        for examples in updates:
            weight = 1 / trainer.batcher.count_labels(examples)
            parts = (examples[start : start + size] for start in range(0, len(examples), size))
            batches = [trainer.batcher.collate(part, weight) for part in parts]
            trainer.train_step(data.Update(2, 0, batches))

    return job


# ---- Search. Each job returns the summaries' ids, for the documents from longest to shortest. ----


def searching(work: Workload, tokenizer: Tokenizer, search: Callable[[Ids], Ids]) -> Job:
    sources = [data.encode(tokenizer, x, work.search.max_source_len) for x, _ in work.pairs]
    sources.sort(key=len, reverse=True)

    def job(size: int) -> list[list[int]]:
        size = size or work.machine.decode_batch
        return [ids for n in range(0, len(sources), size) for ids in search(sources[n : n + size])]

    return job


def our_search(work: Workload) -> Job:
    summarizer = work.load()
    model = for_search(summarizer.model, work.machine)
    pad_id = work.config.pad_id

    def search(sources: list[list[int]]) -> list[list[int]]:
        ids = data.pad(sources, pad_id).to(work.machine.device)
        return [pool[0].ids for pool in beam_search(model, ids, ids != pad_id, work.search)]

    return searching(work, summarizer.tokenizer, search)


def hf_search(work: Workload) -> Job:
    model = load_hf(work, DTYPES[work.machine.search_precision])
    config = work.config
    settings = search_to_hf(work.search, config)
    eos = config.eos_id

    @torch.inference_mode()
    def search(sources: list[list[int]]) -> list[list[int]]:
        ids = data.pad(sources, config.pad_id).to(work.machine.device)
        rows = model.generate(ids, attention_mask=(ids != config.pad_id).long(), **settings)[:, 1:]
        return [row[: row.index(eos) + 1] if eos in row else row for row in rows.tolist()]

    return searching(work, work.load().tokenizer, search)


def ctranslate2_search(work: Workload, folder: str, kind: str) -> Job:
    import ctranslate2

    s = work.search
    tokenizer = work.load().tokenizer
    assert isinstance(tokenizer, BartTokenizer)
    bpe = tokenizer.bpe
    vocab = bpe.get_vocab()
    threads = torch.get_num_threads()
    translator = ctranslate2.Translator(folder, compute_type=kind, intra_threads=threads)

    def search(sources: list[list[int]]) -> list[list[int]]:
        results = translator.translate_batch(
            [list(map(bpe.id_to_token, source)) for source in sources],
            target_prefix=[["<s>"]] * len(sources) if s.forced_bos is not None else None,
            beam_size=s.beam_size,
            min_decoding_length=s.min_len,
            max_decoding_length=s.max_len - 2,  # it counts neither the start token nor EOS
            length_penalty=s.length_penalty,
            no_repeat_ngram_size=s.no_repeat_ngram,
        )
        return [[*(vocab[x] for x in one.hypotheses[0]), tokenizer.eos_id] for one in results]

    return searching(work, tokenizer, search)
