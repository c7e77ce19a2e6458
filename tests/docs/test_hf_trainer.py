"""docs/hf_trainer.py, and the page about it."""

import pages
import pytest
import tiny
import torch
import transformers

import rteafor
from docs.hf_trainer import RTeaForTrainer

NO_DROPOUT = {"dropout": 0, "attention_dropout": 0, "activation_dropout": 0}


@pytest.fixture(params=["bart", "t5", pytest.param("t5-small", marks=pytest.mark.hub)])
def make(request, hf_folders, tmp_path):
    """A trainer for one update of plain SGD at rate 1, which moves each weight by its gradient."""
    name = "google-t5/t5-small" if request.param == "t5-small" else hf_folders["bart"]
    if request.param == "t5":
        name = hf_folders["pegasus"]  # its tokenizer has T5's control tokens, and no BOS
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = [tokenizer(document, text_target=summary) for document, summary in tiny.pairs(8)]

    def load():
        torch.manual_seed(0)
        if request.param == "t5":
            sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
            config = transformers.T5Config(vocab_size=len(tokenizer), **sizes, dropout_rate=0)
            config.decoder_start_token_id = 0
            return transformers.T5ForConditionalGeneration(config)
        changes = NO_DROPOUT if request.param == "bart" else {"dropout_rate": 0}
        return transformers.AutoModelForSeq2SeqLM.from_pretrained(name, **changes)

    def make(size=8, beta=1.0, collator=None, **more):  # with beta 1, no mask depends on the batch
        args = transformers.Seq2SeqTrainingArguments(
            tmp_path,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=8 // size,
            **{"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1},
            **{"save_strategy": "no", "report_to": [], "use_cpu": True, "disable_tqdm": True},
            **more,
        )
        data = {"train_dataset": rows, "eval_dataset": rows}
        return RTeaForTrainer(
            load(), tokenizer, 3, 0.5, beta, data_collator=collator, args=args, **data
        )

    return make


def weights(trainer):
    return torch.cat([p.detach().flatten() for p in trainer.model.parameters()])


def test_accumulated_batches_give_one_gradient_from_one_encoder_pass_each(make):
    whole, parts, passes = make(size=8), make(size=2), []
    assert len({len(row["labels"]) for row in whole.train_dataset}) > 3
    before = weights(whole)
    parts.model.get_encoder().register_forward_hook(lambda _, __, out: passes.append(len(out[0])))
    losses = [trainer.train().training_loss for trainer in (whole, parts)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-5) and passes == [2, 2, 2, 2]
    assert tiny.error(weights(parts) - before, weights(whole) - before) < 1e-4


@pytest.mark.parametrize("generate", [False, True])
def test_evaluation_is_on_the_true_view(make, generate):
    trainer = make(beta=0.4, predict_with_generate=generate, generation_max_length=6)
    batch = trainer.data_collator(trainer.eval_dataset)
    assert trainer.processing_class.bos_token_id not in batch["labels"].flatten().tolist()
    expected = trainer.model.eval()(**batch).loss.item()
    assert [trainer.evaluate()["eval_loss"] for _ in "12"] == pytest.approx([expected] * 2)
    if generate:
        ids = trainer.predict(trainer.eval_dataset).predictions
        assert ids.ndim == 2 and len(ids) == 8 and ids.dtype.kind == "i"


def test_labels_that_were_padded_with_the_pad_id_are_left_out(make):
    plain, padded = make(), make()
    tokenizer = padded.processing_class
    padded.train_dataset = [
        tokenizer(document, text_target=summary, padding="max_length", max_length=60)
        for document, summary in tiny.pairs(8)
    ]
    assert tokenizer.pad_token_id in padded.train_dataset[0]["labels"]
    assert padded.train().training_loss == pytest.approx(plain.train().training_loss, rel=1e-4)


def test_a_users_own_collator_is_used(make):
    plain, widths = make(), []
    pad = transformers.DataCollatorForSeq2Seq(plain.processing_class, pad_to_multiple_of=31)

    def collator(rows):
        widths.append((batch := pad(rows))["labels"].size(1))
        return batch

    loss = make(collator=collator).train().training_loss
    assert loss == pytest.approx(plain.train().training_loss, rel=1e-4)
    assert widths and widths[0] % 31 == 0


def bart_trainer(model, folder, out, **more):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = [tokenizer(document, text_target=summary) for document, summary in tiny.pairs(4)]
    quiet = {"save_strategy": "no", "report_to": [], "use_cpu": True, "disable_tqdm": True}
    args = transformers.Seq2SeqTrainingArguments(out, **quiet, **more)
    return RTeaForTrainer(model, tokenizer, 3, args=args, train_dataset=rows)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_checkpoint_in_half_precision_learns_as_in_float32(hf_folders, tmp_path, dtype):
    load = transformers.AutoModelForSeq2SeqLM.from_pretrained
    load(hf_folders["bart"]).to(dtype).save_pretrained(tmp_path / "half")
    trained = []
    for model in load(tmp_path / "half"), load(tmp_path / "half", dtype=torch.float32):
        trainer = bart_trainer(model, hf_folders["bart"], tmp_path, max_steps=3)
        trainer.train()
        trained.append(weights(trainer))
    assert tiny.error(*trained) < 1e-6


@pytest.mark.parametrize("has_own_search", [False, True])
def test_a_bart_that_forced_no_bos_writes_what_it_learned(hf_folders, tmp_path, has_own_search):
    folder = hf_folders["bart"]
    model = tiny.hf_model("bart", tiny.hf_config(folder).vocab_size, decoder_layers=1, **NO_DROPOUT)
    assert model.generation_config.forced_bos_token_id is None
    search = transformers.GenerationConfig(decoder_start_token_id=2, eos_token_id=2, pad_token_id=1)
    more = {"generation_config": search} if has_own_search else {}
    trainer = bart_trainer(model, folder, tmp_path, max_steps=80, learning_rate=0.02, **more)
    trainer.train()
    trainer.save_model()

    saved = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    for row in trainer.train_dataset:
        written = saved.generate(torch.tensor([row["input_ids"]]), max_length=40)
        assert written[0, 1:].tolist() == row["labels"]


def test_a_model_whose_texts_do_not_begin_with_bos_keeps_its_first_token(hf_folders, tmp_path):
    """As mBART does, whose forced token names a language."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(hf_folders["pegasus"], bos_token="<unk>")
    model = tiny.hf_model("pegasus")
    model.generation_config.forced_bos_token_id = 7
    args = transformers.Seq2SeqTrainingArguments(tmp_path, report_to=[], use_cpu=True)
    RTeaForTrainer(model, tokenizer, 3, args=args)
    assert model.generation_config.forced_bos_token_id == 7


def test_mixed_precision_reaches_every_layer(make):
    trainer, dtypes = make(bf16=True), set()
    for layer in trainer.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda _, __, out: dtypes.add(out.dtype))
    trainer.train()
    assert dtypes == {torch.bfloat16}


@pytest.mark.long
def test_the_script_trains_and_saves_a_model(script, hf_folders, tmp_path):
    tiny.write_jsonl(tmp_path / "pairs.jsonl", map(tiny.record, range(8)))
    [line] = pages.blocks("docs/hugging-face.md", "sh")
    _, file, _, *rest = line.split()
    process = script(tiny.ROOT / file, hf_folders["bart"], *rest)
    err = process.communicate()[1]
    assert process.returncode == 0, err
    before, after = (
        rteafor.load(x).model.head.weight for x in (hf_folders["bart"], tmp_path / rest[1])
    )
    assert 0 < (after - before).abs().max() < 1e-3


def test_the_pages_use_of_an_export(hf_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    summarizer = rteafor.load(hf_folder)
    rteafor.finetune(summarizer, tiny.pairs(2), steps=1, min_len=6, max_len=9)
    rteafor.export(summarizer, "mine-hf")
    names = {"document": tiny.pairs(1)[0][0]}
    exec(*pages.blocks("docs/hugging-face.md", "python"), names)
    assert [names["summary"].strip()] == summarizer.summarize([names["document"]], precision="fp32")
