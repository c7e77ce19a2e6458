import ast
import contextlib
import gc
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import faulty
import pytest
import tiny
import torch
from hypothesis import settings

import rteafor
from rteafor.support import sizing

settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")
gc.freeze()  # experiments collect garbage before each run, and need not search the libraries


def may_use_the_card(test):
    return test.path.name == "test_cuda.py"


def pytest_collection_modifyitems(items):
    """The card's tests come first, because torch.compile remembers having seen no card."""
    items.sort(key=may_use_the_card, reverse=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Any other test finds no card, nor do its fixtures and the processes that it starts."""

    def no_driver(words, **_):
        raise FileNotFoundError(words[0])

    with pytest.MonkeyPatch.context() as patch:
        if not may_use_the_card(item):
            patch.setenv("CUDA_VISIBLE_DEVICES", "")  # only a new process reads this
            patch.setattr(torch.cuda, "is_available", lambda: False)
            patch.setattr(torch.cuda, "device_count", lambda: 0)
            without_driver = SimpleNamespace(**vars(subprocess) | {"run": no_driver})
            patch.setattr(sizing, "subprocess", without_driver)
        return (yield)


@pytest.fixture(scope="session")
def real_data():
    """The folder that RTEAFOR_DATA names. It holds:

    xsum/{train,validation,test}.jsonl   Narayan et al., 2018, with id, document and summary
    cnndm/test.jsonl                     Hermann et al., 2015; See et al., 2017, likewise
    reuters/reuters21578.tar.gz          the archive of the headlines
    pegasus-xsum/                        the spiece.model and JSON files of google/pegasus-xsum
    scored/xsum.topic-convs2s.txt and scored/xsum.references.txt, as XSum's authors released them
    """
    if not (folder := os.environ.get("RTEAFOR_DATA")):
        pytest.skip("RTEAFOR_DATA does not name a folder of real articles (see tests/conftest.py)")
    return Path(folder)


@pytest.fixture(scope="session")
def hf_folders(tmp_path_factory):
    """A tiny random model of each family, as Transformers saves it, with a tokenizer."""
    folders = {family: tmp_path_factory.mktemp(family) for family in tiny.FAMILIES}
    for family, folder in folders.items():
        tiny.write_hf_folder(family, folder)
    return folders


@pytest.fixture(params=tiny.FAMILIES)
def hf_folder(request, hf_folders):
    return hf_folders[request.param]


@pytest.fixture
def summarizer(hf_folder):
    """A summarizer that searches as one that we have trained does, with <s> forced."""
    summarizer = rteafor.load(hf_folder)
    rteafor.finetune(summarizer, tiny.pairs(1), steps=1, lr=0, max_len=16)
    return summarizer


@pytest.fixture(scope="session")
def pairs_folder(tmp_path_factory):
    """Splits of 10, 3 and 5 rows."""
    folder = tmp_path_factory.mktemp("pairs")
    for split, rows in ("train", range(10)), ("validation", range(10, 13)), ("test", range(13, 18)):
        tiny.write_jsonl(folder / f"{split}.jsonl", [tiny.record(row) for row in rows])
    return folder


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs a command line in this process, from an empty folder. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)

    def run(*words, main=rteafor.main, fails=False):
        capsys.readouterr()
        try:
            main([str(word) for word in words])
            code = 0
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        if isinstance(code, str):  # what the interpreter would do with it
            code, err = 1, err + code
        assert bool(code) == fails, err
        return SimpleNamespace(code=code, out=out, err=err, message=err.strip().rpartition("\n")[2])

    return run


@pytest.fixture
def train_flags(hf_folders, pairs_folder):
    """Six updates of the tiny BART: two epochs, each of 4 + 4 + 2 rows."""
    flags = "--steps 6 --batch-size 4 --lr 1e-3 --max-len 12 --max-target-len 16"
    flags += " --device cpu --precision fp32"
    return ["--dataset", pairs_folder, "--model", hf_folders["bart"], *flags.split()]


@pytest.fixture
def script(tmp_path):
    """Starts Python on a command line, as a process of its own."""

    def start(*words, **variables):
        return subprocess.Popen(
            [sys.executable, *map(str, words)],
            cwd=tmp_path,
            env=os.environ
            | {"PYTHONPATH": os.pathsep.join(map(str, [tiny.ROOT, tiny.ROOT / "tests"]))}
            | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    return start


@pytest.fixture
def checkout(script, tmp_path):
    """A copy of the program in the working folder, for a learner to edit."""
    for path in tiny.ROOT.glob("*.py"):
        shutil.copy(path, tmp_path)
    for name in "support", "extras", "experiments":
        shutil.copytree(tiny.ROOT / name, tmp_path / name)

    def add(name, code, to_class=None):
        """At the end of that class, or else after the file's last function or class."""
        source = (tmp_path / name).read_text(encoding="utf-8")
        definitions = [x for x in ast.parse(source).body if hasattr(x, "name")]
        end = [x for x in definitions if to_class in (None, x.name)][-1].end_lineno
        lines = source.splitlines()
        lines.insert(end, textwrap.indent(code, "    " if to_class else ""))
        (tmp_path / name).write_text("\n".join(lines), encoding="utf-8")

    def run(*words, fails=False):
        process = script(*words, PYTHONPATH="", PYTHONDONTWRITEBYTECODE="1")
        out, err = process.communicate()
        assert bool(process.returncode) == fails and "Traceback" not in err, err
        return SimpleNamespace(out=out, err=err)

    return SimpleNamespace(folder=tmp_path, add=add, run=run)


@pytest.fixture
def stopped(command):
    """Runs a command until it is told to stop, in one of its updates."""

    def run(step, *words, **how):
        with pytest.MonkeyPatch.context() as patch:
            faulty.plant("update", step, lambda: signal.raise_signal(signal.SIGTERM), patch.setattr)
            return command(*words, fails=True, **how)

    return run


@pytest.fixture
def steady_flags(train_flags, hf_folders, tmp_path):
    """The same, with no dropout of any kind."""
    folder = shutil.copytree(hf_folders["bart"], tmp_path / "steady")
    tiny.edit_json(folder / "config.json", dropout=0, attention_dropout=0, activation_dropout=0)
    return [*train_flags, "--model", folder]


@pytest.fixture(autouse=True)
def undrawn(request, monkeypatch):
    """A picture takes a second, so only the tests that are marked `draws` get any."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr("experiments.plots.save", lambda *_: None)


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    """A process takes seconds to start, so only the tests that use `checkout` give a run one."""

    def run_command(flags):
        try:
            with contextlib.redirect_stdout(sys.stderr):
                rteafor.main(rteafor.flags.spelled(flags))
        except SystemExit as stop:
            return stop.code
        return 0

    monkeypatch.setattr("experiments.lab.run_command", run_command)
    monkeypatch.setattr("experiments.lab.free_memory", lambda: None)
    monkeypatch.setattr("experiments.lab.fingerprint_now", rteafor.fingerprint.code_fingerprint)
