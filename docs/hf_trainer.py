"""R-TeaFor in Hugging Face's Seq2SeqTrainer. It needs `transformers` and `accelerate`.

    python docs/hf_trainer.py facebook/bart-base pairs.jsonl trained

Each line of pairs.jsonl has a "document" and a "summary". The model is saved in the folder trained.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from rteafor import mask_tokens, rteafor_loss


class RTeaForTrainer(transformers.Seq2SeqTrainer):
    def __init__(
        self,
        model: Any,
        processing_class: Any,  # the tokenizer
        mask_id: int,
        alpha: float = 0.04,
        beta: float = 0.4,
        data_collator: Any = None,
        **rest: Any,
    ) -> None:
        self.mask_id, self.alpha, self.beta = mask_id, alpha, beta
        model.float()  # some checkpoints load in half precision, in which AdamW wrecks the weights
        # <s> is given in use too, and padding is no word. So neither is masked or predicted.
        bos = processing_class.bos_token_id
        given = bos, processing_class.pad_token_id
        self.keep = [token for token in given if token is not None]
        pad = data_collator or transformers.DataCollatorForSeq2Seq(processing_class)

        def collate(rows: list[Any]) -> dict[str, Tensor]:
            batch = pad(rows)
            labels = batch["labels"]
            batch["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(labels)
            batch["labels"] = labels.masked_fill(torch.isin(labels, torch.tensor(self.keep)), -100)
            return batch

        super().__init__(model, data_collator=collate, processing_class=processing_class, **rest)
        self.encoder = model.get_encoder()
        self.model_accepts_loss_kwargs = True  # so that each update's labels are counted
        if processing_class("").input_ids[:1] == [bos]:  # <s> is not taught, so it must be forced
            model.generation_config.forced_bos_token_id = bos

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if not model.training:  # evaluate on the true view
            return super().compute_loss(model, inputs, return_outputs)
        prefix = inputs["decoder_input_ids"]
        labels = inputs["labels"]
        masked = mask_tokens(prefix, self.mask_id, self.beta, self.keep)
        with self.accelerator.autocast():  # only a call of the whole model gets it unasked
            encoded = self.encoder(inputs["input_ids"], inputs["attention_mask"]).last_hidden_state
        logits = model(
            encoder_outputs=(encoded.repeat(2, 1, 1),),  # one encoder pass serves both views
            attention_mask=inputs["attention_mask"].repeat(2, 1),
            decoder_input_ids=torch.cat([prefix, masked]),
            use_cache=False,
        ).logits
        true_logits, masked_logits = logits.chunk(2)
        loss = rteafor_loss(true_logits, masked_logits, labels, self.alpha).loss
        return loss * (labels != -100).sum() / num_items_in_batch  # its share of the update


def main(name: str, data: str, out: str) -> None:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    mask_id = tokenizer.mask_token_id
    if mask_id is None or mask_id >= model.config.vocab_size:  # as in T5 and bart-large-cnn
        mask_id = tokenizer.unk_token_id

    rows = []
    longest = min(512, getattr(model.config, "max_position_embeddings", 512))
    for line in filter(bytes.strip, Path(data).read_bytes().splitlines()):
        pair = json.loads(line)
        texts = {"text": pair["document"], "text_target": pair["summary"]}
        rows.append(tokenizer(**texts, truncation=True, max_length=longest))

    args = transformers.Seq2SeqTrainingArguments(out, learning_rate=3e-5, report_to="none")
    trainer = RTeaForTrainer(model, tokenizer, mask_id, args=args, train_dataset=rows)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
