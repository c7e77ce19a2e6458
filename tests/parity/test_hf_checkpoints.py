"""A checkpoint means what it means to Hugging Face, or is refused."""

import json
import pickle
import shutil

import pytest
import tiny
import torch
import transformers
from safetensors.torch import save_model

import rteafor
from rteafor import convert_weights, data
from rteafor.support.tokenizer import load_tokenizer

DOCUMENTS = [document for document, _ in tiny.pairs(4)]
TAGGED = ["#Ann#: The mill shut.", "The storm <spk2> closed it, #Ann#."]


@pytest.fixture
def bart(hf_folders, tmp_path):
    return shutil.copytree(hf_folders["bart"], tmp_path / "start")


def our_ids(folder, documents):
    pools = rteafor.load(folder).pools(documents, device="cpu", precision="fp32")
    return [pool[0].ids for pool in pools]


def their_ids(folder, documents):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    hf = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    inputs = [tokenizer(document, return_tensors="pt") for document in documents]
    return [hf.generate(**one)[0, 1:].tolist() for one in inputs]


@pytest.mark.parametrize(
    ("config", "generation"),
    [
        ({}, {"max_new_tokens": 5, "min_length": 30}),
        ({}, {"min_new_tokens": 8}),
        ({}, {"no_repeat_ngram_size": 0}),
        ({}, {"no_repeat_ngram_size": 1}),
        ({}, {"decoder_start_token_id": 0}),
        ({"decoder_start_token_id": None}, {"decoder_start_token_id": 0}),
        ({"decoder_start_token_id": None}, {"decoder_start_token_id": None}),
        ({"decoder_start_token_id": None}, None),
        ({}, {"decoder_start_token_id": None}),
        ({}, {"force_bos_token_to_be_generated": True, "_from_model_config": True}),
        ({"force_bos_token_to_be_generated": True}, None),
    ],
    ids=str,
)
def test_search_settings_mean_what_they_do_in_hugging_face(bart, config, generation):
    usual = {"num_beams": 2, "max_length": 12, "min_length": 7, "no_repeat_ngram_size": 3}
    tiny.edit_json(bart / "generation_config.json", **usual, _from_model_config=False)
    eager = tiny.hf_model("bart", tiny.hf_config(bart).vocab_size)
    eager.final_logits_bias[0, 2] = 9  # it ends as soon as it may
    save_model(eager, bart / "model.safetensors")
    plain = our_ids(bart, DOCUMENTS)
    if generation is None:
        (bart / "generation_config.json").unlink()
        config = usual | config
    else:
        tiny.edit_json(bart / "generation_config.json", **generation)
    tiny.edit_json(bart / "config.json", **config)
    assert our_ids(bart, DOCUMENTS) == their_ids(bart, DOCUMENTS) != plain


@pytest.mark.parametrize("size", [0, 2])
def test_a_checkpoint_keeps_its_own_blocking_but_presets_and_training_block_trigrams(
    command, train_flags, bart, pairs_folder, size
):
    tiny.edit_json(bart / "generation_config.json", no_repeat_ngram_size=size)
    rteafor.export(rteafor.load(bart), "exported")
    flags = "evaluate", "--dataset", pairs_folder, "--model", "exported", "--max-len", 9
    assert f"--no-repeat-ngram={size}" in command(*flags).err
    assert "--no-repeat-ngram=3" in command(*flags, "--preset", "xsum").err
    assert "--no-repeat-ngram=3" in command(*train_flags, "--model", "exported", "--steps=1").err


@pytest.mark.parametrize(
    "lacked",
    [
        {"bad_words_ids": [[8]]},
        {"repetition_penalty": 1.2},
        {"eos_token_id": [2, 9]},
        {"early_stopping": "never"},
        {"next_years_idea": 0.5},
    ],
    ids=str,
)
def test_a_search_that_would_not_be_hfs_is_refused(
    command, train_flags, bart, pairs_folder, lacked
):
    idle = {"repetition_penalty": 1.0, "do_sample": False, "top_k": 5, "output_scores": True}
    tiny.edit_json(bart / "generation_config.json", **idle)
    plain = rteafor.load(bart).summarize(DOCUMENTS, max_len=9)
    tiny.edit_json(bart / "generation_config.json", **lacked)
    rteafor.load(bart).save("saved")
    rteafor.export(rteafor.load("saved"), "exported")
    with pytest.raises(rteafor.UserError, match=f"with {min(lacked)}, .* `plain_search`"):
        rteafor.load("exported").summarize(DOCUMENTS)
    assert rteafor.load("saved").summarize(DOCUMENTS, max_len=9, plain_search=True) == plain

    flags = "evaluate", "--dataset", pairs_folder, "--model", bart, "--max-len", 9
    assert "--plain-search" in command(*flags, fails=True).message
    assert "ROUGE-1" in command(*flags, "--plain-search").out
    trained = tiny.folder_of(command(*train_flags, "--model", bart, "--steps", 1))
    assert len(rteafor.load(trained).summarize(DOCUMENTS)) == 4


def resaved(source, folder, tags=False, **options):
    """As today's Transformers saves it, which is with a tokenizer.json alone."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, **options)
    hf = transformers.AutoModelForSeq2SeqLM.from_pretrained(source)
    if tags:
        tokenizer.add_tokens(["#Ann#"])
        tokenizer.add_special_tokens({"additional_special_tokens": ["<spk2>"]})
        torch.manual_seed(0)
        hf.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tokenizer.save_pretrained(folder)
    hf.save_pretrained(folder)
    assert not (folder / "spiece.model").exists()
    return folder


def assert_same_tokenizer(ours, theirs, texts):
    theirs = transformers.AutoTokenizer.from_pretrained(theirs)
    tokenizer = rteafor.load(ours).tokenizer
    for text in texts:
        ids = data.encode(tokenizer, text, 1000)
        assert ids == theirs(text).input_ids
        words = [
            i
            for i in ids
            if i not in (theirs.bos_token_id, theirs.eos_token_id, theirs.unk_token_id)
        ]
        assert tokenizer.decode(ids) == theirs.decode(words)


@pytest.mark.parametrize("tags", [False, True])
def test_todays_tokenizers_through_training_and_export(command, hf_folder, tmp_path, tags):
    start = resaved(hf_folder, tmp_path / "start", tags)
    texts = DOCUMENTS + TAGGED if tags else DOCUMENTS
    rows = [{"text": f"{text} {n * 'a'}", "summary": text} for n in range(9) for text in texts]
    flags = "--steps 2 --max-len 9 --min-len 9 --out run"
    command(
        "--dataset", tiny.write_jsonl(tmp_path / "a.jsonl", rows), "--model", start, *flags.split()
    )
    command("run", "exported", "--to-hf", main=convert_weights.main)
    again = resaved("exported", tmp_path / "again")
    for ours, theirs in (start, start), ("run", start), ("run", "exported"), (again, start):
        assert_same_tokenizer(ours, theirs, texts)
    assert our_ids("run", texts) == their_ids("exported", texts) == our_ids(again, texts)

    tokenizer = pickle.loads(pickle.dumps(rteafor.load(start).tokenizer))
    control = {*tokenizer.bos, tokenizer.eos_id, tokenizer.pad_id, tokenizer.mask_id}
    assert not control & set(tokenizer.encode("a </s> b<s> <pad> <mask> <mask_2> c"))


@pytest.mark.parametrize("todays", [True, False])
def test_a_prefix_space_is_read_and_kept(command, bart, tmp_path, todays):
    plain = rteafor.load(bart).tokenizer
    if todays:
        bart = resaved(bart, tmp_path / "spaced", add_prefix_space=True)
    else:
        (bart / "tokenizer_config.json").write_text('{"add_prefix_space": true}')
    command(bart, "ours", main=convert_weights.main)
    command("ours", "exported", "--to-hf", main=convert_weights.main)
    assert (
        rteafor.load("ours").tokenizer.encode("mill")
        == plain.encode(" mill")
        != plain.encode("mill")
    )
    for theirs in bart, "exported":
        assert_same_tokenizer("ours", theirs, DOCUMENTS)


def test_truncation_and_padding_saved_with_a_tokenizer_do_nothing(bart, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bart)
    tokenizer(DOCUMENTS, truncation=True, max_length=4, padding="max_length")
    tokenizer.backend_tokenizer.save(str(bart / "tokenizer.json"))
    assert json.loads((bart / "tokenizer.json").read_bytes())["truncation"]
    assert_same_tokenizer(bart, bart, DOCUMENTS)


def test_added_tokens_that_cannot_be_used_are_named(command, bart, hf_folders, tmp_path):
    (bart / "added_tokens.json").write_text('{"#Ann#": 9000}')
    message = command(bart, "ours", main=convert_weights.main, fails=True).message
    assert "adds the token '#Ann#'" in message and "save_pretrained" in message
    shutil.copy(
        resaved(hf_folders["bart"], tmp_path / "tagged", tags=True) / "tokenizer.json", bart
    )
    assert "resize_token" in command(bart, "other", main=convert_weights.main, fails=True).message


def test_the_real_pegasus_vocabulary_as_todays_transformers_saves_it(real_data, tmp_path):
    theirs = transformers.AutoTokenizer.from_pretrained(real_data / "pegasus-xsum")
    theirs.save_pretrained(tmp_path)
    old, new = (load_tokenizer(x, "pegasus") for x in (real_data / "pegasus-xsum", tmp_path))
    rows = tiny.read_jsonl(real_data / "xsum/validation.jsonl")
    for text in *(row["document"] for row in rows), "One.<n>Two </s> <pad> <unk_7>.\n":
        assert new.encode(text) == old.encode(text)
        assert new.decode(new.encode(text)) == old.decode(old.encode(text))


@pytest.mark.hub
def test_the_real_bart_vocabulary_with_a_prefix_space(tmp_path):
    theirs = transformers.AutoTokenizer.from_pretrained("facebook/bart-base", add_prefix_space=True)
    theirs.save_pretrained(tmp_path)
    assert load_tokenizer(tmp_path, "bart").encode("Rain") == [8699]


@pytest.mark.parametrize(
    "generation",
    [{"max_new_tokens": 20}, {"num_beams": 3, "max_length": 20, "length_penalty": 2.0}],
)
def test_we_add_nothing_to_a_checkpoints_own_search(hf_folder, tmp_path, generation):
    """Neither trigram blocking, nor the settings that a parent model left for the old pipeline."""
    folder = shutil.copytree(hf_folder, tmp_path / "tuned")
    task = {"min_length": 56, "max_length": 60, "num_beams": 4, "no_repeat_ngram_size": 3}
    tiny.edit_json(folder / "config.json", task_specific_params={"summarization": task})
    silent = {"num_beams": None, "no_repeat_ngram_size": None, "_from_model_config": False}
    tiny.edit_json(folder / "generation_config.json", **silent | generation)
    search = rteafor.load(folder).search
    assert (search.min_len, search.no_repeat_ngram) == (0, 0)
    assert our_ids(folder, DOCUMENTS) == their_ids(folder, DOCUMENTS)


def test_ctranslate2_converts_an_export(hf_folder, tmp_path):
    ctranslate2 = pytest.importorskip("ctranslate2")
    summarizer = rteafor.load(hf_folder)
    rteafor.export(summarizer, tmp_path / "hf")
    ctranslate2.converters.TransformersConverter(str(tmp_path / "hf")).convert(tmp_path / "ct2")

    spelled = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf").convert_ids_to_tokens
    source = torch.tensor([data.encode(summarizer.tokenizer, DOCUMENTS[0], 64)])
    target = summarizer.tokenizer.encode("The mill shut")
    prefix = torch.tensor([[[summarizer.model.config.start_id, *target[:-1]]]])
    log_p = summarizer.model(source, source >= 0, prefix)[0, 0].log_softmax(-1)
    translator = ctranslate2.Translator(str(tmp_path / "ct2"))
    [theirs] = translator.score_batch([spelled(source[0].tolist())], [spelled(target)])
    ours = log_p[range(len(target)), target].tolist()
    assert theirs.log_probs[: len(target)] == pytest.approx(ours, abs=1e-3)


def test_a_model_that_hfs_trainer_has_evaluated_and_saved_searches(hf_folders, tmp_path):
    hf = tiny.transformers
    folder = shutil.copytree(hf_folders["bart"], tmp_path / "trained")
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(folder)
    arguments = hf.Seq2SeqTrainingArguments(
        folder, predict_with_generate=True, use_cpu=True, report_to="none"
    )
    rows = [{"input_ids": [0, 7, 8, 2], "attention_mask": [1] * 4, "labels": [0, 7, 2]}]
    trainer = hf.Seq2SeqTrainer(model, arguments, eval_dataset=rows, compute_metrics=lambda _: {})
    trainer.evaluate()
    trainer.save_model()
    assert len(rteafor.load(folder).summarize(["The mill"])) == 1
