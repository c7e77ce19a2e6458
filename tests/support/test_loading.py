"""A model's folder that is not what it seems gets a message with the right remedy."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import tiny
import tokenizers
import torch
from safetensors.torch import load_file, save_file

import rteafor
from rteafor import convert_weights
from rteafor.extras.tiny import learn_tokenizer

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 557709915\n"


@pytest.fixture
def refusal(command, hf_folders, tmp_path):
    """The message for a copy of a model that `spoil` has changed."""

    def run(spoil, family="bart"):
        spoil(folder := shutil.copytree(hf_folders[family], tmp_path / "model"))
        with pytest.raises(ValueError) as error:
            rteafor.load(folder)
        assert (
            str(error.value)
            in command(folder, "out", main=convert_weights.main, fails=True).message
        )
        return str(error.value)

    return run


def renamed(folder, name):
    tensors = load_file(folder / "model.safetensors")
    save_file({name(key): x.clone() for key, x in tensors.items()}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    "spoil",
    [
        lambda folder: (folder / "adapter_config.json").write_text("{}"),
        lambda folder: renamed(folder, lambda name: name.replace("q_proj", "q_proj.lora_A")),
    ],
)
def test_an_adapter_is_never_passed_over(refusal, spoil):
    assert "merge_and_unload" in refusal(spoil)


@pytest.mark.parametrize("name", ["model.safetensors", "vocab.json"])
def test_a_pointer_in_place_of_a_models_file(refusal, name):
    assert "git lfs pull" in refusal(lambda folder: (folder / name).write_text(POINTER))


def test_a_vocabulary_that_is_larger_than_the_embedding(refusal):
    larger = learn_tokenizer([f"word{n}x{n * n}" for n in range(3000)], 600)
    assert re.search(
        r"has \d+ ids, and its embedding \d+",
        refusal(partial(tiny.save_tokenizer, larger), "pegasus"),
    )


@pytest.mark.parametrize("kind", ["vocab.txt", "WordPiece", "Metaspace"])
def test_a_bart_with_another_tokenizer(refusal, kind):
    def spoil(folder):
        vocab = json.loads((folder / "vocab.json").read_bytes())
        for name in "vocab.json", "merges.txt":
            (folder / name).unlink()
        if kind == "vocab.txt":  # as Chinese ones have
            return (folder / kind).write_text("[PAD]\n[UNK]\n")
        other = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocab, unk_token="<unk>"))
        if kind == "Metaspace":  # as Korean ones have
            other = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
            other.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
        other.save(str(folder / "tokenizer.json"))

    assert "BART's byte-level BPE or PEGASUS's SentencePiece" in refusal(spoil)


@pytest.mark.parametrize(
    "name",
    [
        "_orig_mod.{}".format,
        "module.{}".format,
        "model.{}".format,
        "net.module._orig_mod.{}".format,
        lambda name: name.replace("decoder.layers", "decoder._orig_mod.layers"),
    ],
)
def test_tensors_that_a_wrapper_has_renamed_load(hf_folder, tmp_path, name):
    ours = rteafor.load(renamed(shutil.copytree(hf_folder, tmp_path / "model"), name)).model
    expected = rteafor.load(hf_folder).model.state_dict()
    assert all(torch.equal(x, expected[key]) for key, x in ours.state_dict().items())


def test_a_trainers_folder_is_answered_with_its_checkpoint(command, train_flags, hf_folders):
    shutil.copytree(hf_folders["bart"], "trainer/checkpoint-500")
    message = command(*train_flags, "--model", "trainer", fails=True).message
    assert message.endswith(f"Name {Path('trainer/checkpoint-500')}.")


def test_a_lone_file_of_weights_is_not_a_model(command, train_flags):
    torch.save({}, "model.pt")
    message = command(*train_flags, "--model", "model.pt", fails=True).message
    assert "is one file" in message and "save_pretrained" in message


@pytest.mark.parametrize("name", ["bart.large", "bart.large/model.pt"])
def test_a_checkpoint_of_fairseq_is_named_for_what_it_is(command, name):
    Path("bart.large").mkdir()
    torch.save({}, "bart.large/model.pt")
    assert "fairseq" in command(name, "ours", main=convert_weights.main, fails=True).message
