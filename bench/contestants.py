"""Each contestant loads its model and returns its job, a function of the batch size.

Ours ignore the batch size and take the product's own default. The peers are imported where they
are used, so that no contestant pays for another's start-up or memory.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import beam
import data
import rteafor
from app.machine import sizing
from app.settings import Options
from convert_weights import SEARCH_NAMES, config_from_hf, model_from_hf
from model import Transformer, dropout, release_memory

from .workload import Workload

Job = Callable[[int], Any]


def defaults(work: Workload, model: Transformer) -> sizing.Machine:
    options = Options(precision=work.precision)
    return sizing.fit(options, torch.device(work.device), model.config, work.search)


def load_hf(work: Workload, dtype: torch.dtype, attention: str = "sdpa") -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        work.folder, dtype=dtype, attn_implementation=attention
    )
    return model.to(work.device)


# ---- Training. All share our loop, loss and optimizer, so only the forward pass differs. ---------


def training(
    work: Workload, model: Any, method: Callable[..., rteafor.Loss], max_tokens: int = 0
) -> Job:
    start_id = config_from_hf(work.folder).start_id
    batcher = data.Batcher(work.tokenizer, start_id, 0, 0, max_tokens)
    optimizer = rteafor.make_optimizer(model, weight_decay=0.01)
    scaler = torch.amp.GradScaler(torch.device(work.device).type, enabled=work.precision == "fp16")

    def cut(examples: list[data.Example], size: int) -> list[data.Batch]:
        if max_tokens:
            return batcher.micro_batches(examples)
        examples = sorted(examples, key=lambda example: -len(example.source.ids))
        weight = 1 / batcher.count_labels(examples)
        return [batcher.collate(examples[i:][:size], weight) for i in range(0, len(examples), size)]

    def job(size: int) -> None:
        updates = [data.Update(1, 0, examples, cut(examples, size)) for examples in work.updates]
        for _ in rteafor.train(
            model, method, updates, optimizer, lambda _: 1e-6, scaler, work.dtype
        ):
            if isinstance(model, Transformer):  # it costs time, so the peers are spared it
                release_memory(torch.device(work.device))

    return job


def masking(work: Workload) -> dict[str, Any]:
    return {"mask_id": 3, "beta": 0.4, "keep": [*work.tokenizer.bos, work.tokenizer.pad_id]}


def our_training(work: Workload, paired: bool) -> Job:
    model = model_from_hf(work.folder)
    max_tokens = defaults(work, model).max_tokens
    method = partial(rteafor.teacher_forcing, label_smoothing=0.1)
    if paired:
        method = partial(rteafor.paired_forward, alpha=0.04, label_smoothing=0.1, **masking(work))
    model.to(work.device)
    compiled: Any = torch.compile(method, dynamic=True) if work.compile else method
    return training(work, model, compiled, max_tokens)


def hf_training(work: Workload, shared: bool, our_dropout: bool = False) -> Job:
    """Both views go through HF's model in one call, as R-Drop does it."""

    def method(model: Any, batch: data.Batch) -> rteafor.Loss:
        inputs: dict[str, Any] = {"input_ids": batch.source.repeat(2, 1)}
        if shared:
            encoded = model.get_encoder()(batch.source, batch.source_mask).last_hidden_state
            inputs = {"encoder_outputs": (encoded.repeat(2, 1, 1),)}
        views = torch.cat([batch.prefix, rteafor.mask_tokens(batch.prefix, **masking(work))])
        mask = batch.source_mask.repeat(2, 1)
        out = model(**inputs, attention_mask=mask, decoder_input_ids=views, use_cache=False)
        clean, masked = out.logits.chunk(2)
        return rteafor.rteafor_loss(clean, masked, batch.labels, check=False)

    def lent(x: torch.Tensor, p: float, training: bool) -> torch.Tensor:
        return dropout(x, p) if training and p else x

    if our_dropout:  # any torch model can use it, in an attention that is written out
        setattr(torch.nn.functional, "dropout", lent)  # noqa: B010
    return training(work, load_hf(work, torch.float32, "eager" if our_dropout else "sdpa"), method)


# ---- Search. Each job returns the summaries' ids, in the order of the documents. -----------------


def searching(work: Workload, search: Callable[..., list[list[int]]], fixed_size: int = 0) -> Job:
    sources = [example.source.ids for example in work.examples]

    def job(size: int) -> list[list[int]]:
        found: dict[int, list[int]] = {}
        for rows, ids, mask in data.source_batches(
            sources, fixed_size or size, work.tokenizer.pad_id
        ):
            found |= zip(rows, search(ids.to(work.device), mask.to(work.device)), strict=True)
        return [found[row] for row in range(len(sources))]

    return job


def our_search(work: Workload) -> Job:
    model = model_from_hf(work.folder)
    size = defaults(work, model).decode_batch
    model = beam.for_search(model, torch.device(work.device), work.dtype).pack()
    return searching(work, partial(beam.beam_search, model, search=work.search), size)


def hf_search(work: Workload) -> Job:
    model, eos = load_hf(work, work.dtype), work.tokenizer.eos_id
    settings = {theirs: getattr(work.search, ours) for ours, theirs in SEARCH_NAMES.items()}

    def search(ids: torch.Tensor, mask: torch.Tensor) -> list[list[int]]:
        with torch.inference_mode():
            rows = model.generate(input_ids=ids, attention_mask=mask.long(), **settings)[:, 1:]
        return [row[: row.index(eos) + 1] if eos in row else row for row in rows.tolist()]

    return searching(work, search)


def convert_to_ctranslate2(source: Path, folder: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(str(source)).convert(str(folder), quantization="int8")


def ctranslate2_search(work: Workload, folder: Path) -> Job:
    import ctranslate2

    device, s, bpe = torch.device(work.device), work.search, work.tokenizer.bpe
    translator = ctranslate2.Translator(
        str(folder), device.type, compute_type="int8", intra_threads=torch.get_num_threads()
    )

    def search(ids: torch.Tensor, mask: torch.Tensor) -> list[list[int]]:
        rows = [row[:n] for row, n in zip(ids.tolist(), mask.sum(1).tolist(), strict=True)]
        results = translator.translate_batch(
            [[bpe.id_to_token(i) for i in row] for row in rows],
            target_prefix=[["<s>"]] * len(rows) if s.forced_bos is not None else None,
            beam_size=s.beam_size,
            min_decoding_length=s.min_len,
            max_decoding_length=s.max_len - 2,  # it counts neither the start token nor EOS
            length_penalty=s.length_penalty,
            no_repeat_ngram_size=s.no_repeat_ngram,
        )
        eos = work.tokenizer.eos_id
        return [[*map(bpe.token_to_id, result.hypotheses[0]), eos] for result in results]

    return searching(work, search)
