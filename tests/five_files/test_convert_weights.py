"""Checkpoints in every form that the Hub has them, to ours and back."""

import json
import shutil
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import pytest
import tiny
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import BPE

import rteafor
from rteafor import convert_weights


@pytest.fixture
def source(hf_folder, tmp_path):
    return shutil.copytree(hf_folder, tmp_path / "source")


def take_tensors(folder):
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def assert_same_weights(first, second):
    ours, theirs = (rteafor.load(folder).model.state_dict() for folder in (first, second))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("prefix", ["model.", ""])
@pytest.mark.parametrize(
    "names",
    [["shared"], ["encoder.embed_tokens"], ["decoder.embed_tokens", "lm_head"], ["lm_head"]],
)
def test_the_embedding_under_any_name(hf_folder, source, prefix, names):
    tensors = take_tensors(source)
    embedding = tensors.pop("model.shared.weight")
    tensors |= {f"{name}.weight": embedding.clone() for name in names}
    renamed = {prefix + name.removeprefix("model."): x for name, x in tensors.items()}
    save_file(renamed, source / "model.safetensors")
    assert_same_weights(source, hf_folder)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_every_file_format(hf_folder, source, name, shards):
    tensors = take_tensors(source)
    files = [name.replace(".", f"-{i + 1:05}-of-{shards:05}.") for i in range(shards)]
    homes = {key: files[i % shards] if shards > 1 else name for i, key in enumerate(tensors)}
    save = torch.save if name.endswith(".bin") else save_file
    for file in set(homes.values()):
        save({key: x for key, x in tensors.items() if homes[key] == file}, source / file)
    if shards > 1:
        (source / f"{name}.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_same_weights(source, hf_folder)


def test_sinusoids_that_are_not_stored_are_computed(hf_folders, tmp_path):
    source = shutil.copytree(hf_folders["pegasus"], tmp_path / "source")
    tensors = take_tensors(source)
    kept = {name: x for name, x in tensors.items() if "embed_positions" not in name}
    assert len(kept) == len(tensors) - 2
    save_file(kept, source / "model.safetensors")
    assert_same_weights(source, hf_folders["pegasus"])


def test_there_and_back_is_exact(command, hf_folder, tmp_path):
    command(hf_folder, "ours", main=convert_weights.main)
    command("ours", "back", "--to-hf", main=convert_weights.main)
    before, after = (load_file(f / "model.safetensors") for f in (hf_folder, tmp_path / "back"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    original, returned = rteafor.load(hf_folder), rteafor.load("back")
    assert (returned.model.config, returned.search) == (original.model.config, original.search)


def spoil_tensors(**changes):
    def spoil(folder):
        tensors = take_tensors(folder) | changes
        save_file({k: x for k, x in tensors.items() if x is not None}, folder / "model.safetensors")

    return spoil


def spoil_config(**changes):
    return lambda folder: tiny.edit_json(folder / "config.json", **changes)


def pickle_with_an_object(folder):
    torch.save(take_tensors(folder) | {"object": Fraction(1, 2)}, folder / "pytorch_model.bin")


FAULTS = {
    "fc1.bias is missing": spoil_tensors(**{"model.encoder.layers.1.fc1.bias": None}),
    "shared.weight is missing": spoil_tensors(**{"model.shared.weight": None}),
    "adapter.weight is unknown": spoil_tensors(**{"adapter.weight": torch.ones(2)}),
    "lm_head.weight differs from its shared.weight": spoil_tensors(
        **{"lm_head.weight": torch.ones(2)}
    ),
    "architecture is t5. Use a BART or a PEGASUS": spoil_config(model_type="t5"),
    "activation is silu": spoil_config(activation_function="silu"),
    "other layers than its encoder": spoil_config(decoder_attention_heads=1),
    "its heads is 5": spoil_config(encoder_attention_heads=5, decoder_attention_heads=5),
    "do not fit its config: the shape of head.weight": spoil_config(vocab_size=7),
    "number of decoder layers is 3, and should be 2": spoil_config(decoder_layers=2),
    "number of encoder layers is 2, and should be 4": spoil_config(encoder_layers=4),
    "holds more than weights": pickle_with_an_object,
    "no model.safetensors": take_tensors,
    "truncated or damaged": lambda folder: (folder / "model.safetensors").write_bytes(b"\x08\0\0"),
    "holds its config.json": lambda folder: (folder / "config.json").unlink(),
    "not BART's byte-level BPE": lambda folder: Tokenizer(BPE()).save(f"{folder}/tokenizer.json"),
    "NaN or infinite": spoil_tensors(**{"model.decoder.layers.0.fc2.bias": torch.ones(24) / 0}),
    "has no tokenizer.json": lambda folder: (folder / "vocab.json").unlink(),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_checkpoint_is_refused_and_nothing_is_written(
    command, hf_folders, tmp_path, message
):
    FAULTS[message](shutil.copytree(hf_folders["bart"], tmp_path / "source"))
    assert message in command("source", "dest", main=convert_weights.main, fails=True).message
    assert not (tmp_path / "dest").exists()


def test_a_folder_is_never_overwritten(command, source):
    before = tiny.contents(source)
    assert "not empty" in command(source, source, main=convert_weights.main, fails=True).message
    assert tiny.contents(source) == before


def test_the_export_of_a_run_has_a_card_with_no_text_and_no_path(
    command, train_flags, pairs_folder, hf_folders
):
    command(*train_flags, "--min-len=9", "--alpha=0.5", "--out", "run")
    command("run", "exported", "--to-hf", main=convert_weights.main)
    card = ModelCard.load("exported/README.md")
    rouge1 = json.loads(Path("run/metrics.json").read_bytes())["rouge1"]
    for fact in hf_folders["bart"].name, pairs_folder.name, "--alpha 0.5", f"{rouge1:.2f}":
        assert fact in card.text
    assert card.data.pipeline_tag == "summarization" and "/" not in card.content
    assert not any(summary in card.content for _, summary in tiny.pairs(18))


def card_of(command, *flags):
    command(*flags, "--out", "run")
    rteafor.export(rteafor.load("run"), "exported")
    return Path("exported/README.md").read_text()


def test_a_card_has_the_settings_that_acted(command, train_flags):
    card = card_of(command, *train_flags, "--method=teacher-forcing", "--train-limit=8")
    assert "--train-limit 8" in card and "--label-smoothing 0.1" in card
    assert not any(flag in card for flag in ("--alpha", "--beta", "--augment", "--rate"))


def test_a_card_of_a_folder_that_is_named_like_the_hubs_cache(command, train_flags, hf_folders):
    shutil.copytree(hf_folders["bart"], "models/facebook--bart-base")
    card = card_of(command, *train_flags, "--model=models/facebook--bart-base")
    assert "from facebook--bart-base" in card and "base_model" not in card


@pytest.mark.parametrize(
    "change",
    [
        lambda summarizer: rteafor.finetune(summarizer, tiny.pairs(2), steps=1),
        lambda summarizer: summarizer.model.decoder.layers[0].up.weight.data.zero_(),
        lambda summarizer: setattr(summarizer, "search", replace(summarizer.search, beam_size=1)),
        lambda summarizer: shutil.rmtree("run"),
    ],
    ids=["trained", "pruned", "search", "gone"],
)
def test_a_model_that_is_no_longer_its_runs_has_no_card(command, train_flags, change):
    command(*train_flags, "--out", "run")
    summarizer = rteafor.load("run")
    change(summarizer)
    rteafor.export(summarizer, "exported")
    assert not Path("exported/README.md").exists()
