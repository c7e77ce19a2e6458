"""Whatever goes wrong in a save, what the user had before is still there."""

import errno
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

import faulty
import pytest
import tiny

import rteafor
from rteafor import convert_weights

PAIRS = tiny.pairs(10)


@pytest.fixture
def summarizer(hf_folders):
    return rteafor.load(hf_folders["bart"])


def test_a_disk_that_fills_leaves_the_earlier_save(summarizer, tmp_path, monkeypatch):
    def full():
        raise OSError("No space left on device")

    summarizer.save(tmp_path)
    before = tiny.contents(tmp_path)
    rteafor.finetune(summarizer, PAIRS, steps=2, beam_size=2)
    faulty.plant("model", 1, full, monkeypatch.setattr)
    with pytest.raises(rteafor.UserError, match="No space"):
        summarizer.save(tmp_path)
    assert tiny.contents(tmp_path) == before


@pytest.mark.parametrize("names", [["search.json"], ["search.json", "config.json"]])
def test_a_users_files_that_have_our_names_are_not_a_save(summarizer, tmp_path, names):
    for name in names:
        (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(rteafor.UserError):
        summarizer.save(tmp_path)
    assert tiny.contents(tmp_path) == dict.fromkeys(names, b'{"mine": 1}')


def test_a_save_over_another_familys_leaves_none_of_its_tokenizer(hf_folders, tmp_path):
    for family in "pegasus", "bart", "pegasus":
        rteafor.load(hf_folders[family]).save(tmp_path)
        assert rteafor.load(tmp_path).model.config.family == family
        assert (tmp_path / "spiece.model").exists() == (family == "pegasus")


@pytest.mark.parametrize("write", [rteafor.export, rteafor.Summarizer.save])
def test_saved_files_have_the_usual_permissions(summarizer, tmp_path, write):
    (tmp_path / "usual").touch()
    write(summarizer, tmp_path / "model")
    modes = {file.stat().st_mode for file in (tmp_path / "model").iterdir()}
    assert modes == {(tmp_path / "usual").stat().st_mode}


class Killed(BaseException):
    pass


@pytest.mark.parametrize("families", [("bart", "pegasus"), ("pegasus", "bart")])
def test_a_save_that_is_killed_at_any_moment_leaves_one_model_whole(hf_folders, tmp_path, families):
    """From the moment of the kill, the folder is as it is: nothing is tidied up."""
    old, new = (rteafor.load(hf_folders[family]) for family in families)
    rteafor.finetune(old, PAIRS, steps=1)
    for name, summarizer in {"old": old, "new": new}.items():
        summarizer.save(tmp_path / name)
    outcomes = []
    for moment in count():
        folder, calls = shutil.copytree(tmp_path / "old", tmp_path / str(moment)), count()

        def dying(change, calls=calls, moment=moment):
            def call(*arguments, **keywords):
                if next(calls) >= moment:
                    raise Killed
                return change(*arguments, **keywords)

            return call

        with suppress(Killed), pytest.MonkeyPatch.context() as patch:
            for name in "rename", "replace", "unlink", "write_bytes":
                patch.setattr(Path, name, dying(getattr(Path, name)))
            patch.setattr(shutil, "rmtree", dying(shutil.rmtree))
            new.save(folder)
            break
        rteafor.load(folder).save(tmp_path / "found")
        found = tiny.contents(tmp_path / "found")
        outcomes += [name for name in ("old", "new") if tiny.contents(tmp_path / name) == found]
    assert len(outcomes) == moment and outcomes == sorted(outcomes, reverse=True)
    assert outcomes.count("old") > 2 and outcomes.count("new") > 2


def test_a_disk_that_fills_while_the_tokenizer_is_saved(command, hf_folders, monkeypatch):
    def write_bytes(path, content, write=Path.write_bytes):
        if path.name == "merges.txt":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    message = command(hf_folders["bart"], "ours", main=convert_weights.main, fails=True).message
    assert "free space" in message and not Path("ours").exists()
