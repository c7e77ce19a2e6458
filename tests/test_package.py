"""The installed package, the import rules, and the README's example."""

import ast
import graphlib
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pages
import pytest
import tiny

FIVE = ["rteafor.py", "model.py", "data.py", "beam.py", "convert_weights.py"]
BESIDE_DECOYS = """
import glob, rteafor, sys
from importlib.metadata import distribution
from rteafor import mask_tokens, rteafor_loss
assert not {"datasets", "rouge_score", "transformers"} & sys.modules.keys()
assert {"load", "finetune", "rouge", "export", "untrained"} <= set(dir(rteafor))
assert all(callable(getattr(rteafor, name)) for name in dir(rteafor))
assert "site" in sys.modules["rteafor"].__file__
commands = {entry.name: entry.load() for entry in distribution("rteafor").entry_points}
def run(*words):
    sys.argv = list(words)
    commands[words[0]]()
_, model, data = sys.argv
run("rteafor-convert", model, "converted")
run("rteafor", "--dataset", data, "--model", "converted", "--steps=1", "--max-len=5")
flags = "--dataset", data, "--model", "converted", "--steps=1", "--max-len=5"
run("rteafor-experiments", "compare", "--seeds=1", *flags)
run("rteafor-experiments", "curves", *glob.glob("runs/*-rteafor-*"))
summarizer = rteafor.load("converted")
rteafor.finetune(summarizer, [("The mill shut.", "Mill")], method=rteafor.METHODS["pairwise"])
assert len(summarizer.summarize(["The mill"], beam_size=2)) == 1
assert "transformers" not in sys.modules
"""


def test_the_wheel_runs_beside_a_users_own_model_and_data(
    script, hf_folders, pairs_folder, tmp_path
):
    source = tmp_path / "source"
    for name in "app", "experiments":
        shutil.copytree(tiny.ROOT / name, source / name)
    for name in *FIVE, "__init__.py", "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(tiny.ROOT / name, source)
    build = "import os, setuptools.build_meta as b; os.chdir('source'); b.build_wheel('..')"
    err = script("-c", build).communicate()[1]
    wheels = list(tmp_path.glob("*.whl"))
    assert wheels, err
    zipfile.ZipFile(wheels[0]).extractall(tmp_path / "site")
    assert {path.name.partition("-")[0] for path in (tmp_path / "site").iterdir()} == {"rteafor"}

    for decoy in "model", "data", "beam", "app", "convert_weights", "experiments":
        (tmp_path / f"{decoy}.py").write_text("raise SystemExit('a decoy was imported')")
    words = "-c", BESIDE_DECOYS, hf_folders["bart"], pairs_folder
    process = script(*words, PYTHONPATH=str(tmp_path / "site"))
    out, err = process.communicate()
    assert process.returncode == 0 and "ROUGE-1" in out and out.endswith("curves.png\n"), err


@pytest.mark.parametrize("name", ["model", "data"])
def test_a_file_can_be_lifted_out_alone(script, tmp_path, name):
    shutil.copy(tiny.ROOT / f"{name}.py", tmp_path)
    process = script("-c", f"import {name}; print({name}.__file__)", PYTHONPATH="")
    out, err = process.communicate()
    assert out.strip() == str(tmp_path / f"{name}.py"), err
    assert not imports(tiny.ROOT / f"{name}.py") & {"app", *(file[:-3] for file in FIVE)}


def imports(path):
    """The first name of every module that a file imports, wherever in it the import stands."""
    names = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module:
            names.add(node.module)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names.update(alias.name for alias in node.names)
    return {name.partition(".")[0] for name in names}


def imported_files(path):
    """The files of its own package that a file imports."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for module in base, *(base / alias.name for alias in node.names):
                if module.with_suffix(".py").exists():
                    yield module.with_suffix(".py")


def test_the_five_files_import_one_way():
    order = ["model", "data", "beam", "convert_weights", "rteafor"]
    for place, name in enumerate(order):
        assert not imports(tiny.ROOT / f"{name}.py") & {*order[place:], "experiments"}


@pytest.mark.parametrize("package", ["app", "experiments"])
def test_no_imports_run_in_a_circle(package):
    graph = {path: set(imported_files(path)) for path in (tiny.ROOT / package).rglob("*.py")}
    assert sum(map(len, graph.values())) > len(graph)
    graphlib.TopologicalSorter(graph).prepare()


def test_a_room_of_app_imports_only_from_those_before_it():
    rooms = ["files", "machine", "scoring", "runs", "commands.py", "cli.py"]

    def level(path):
        return max((rooms.index(part) for part in path.parts[-2:] if part in rooms), default=-1)

    for path in (tiny.ROOT / "app").rglob("*.py"):
        assert [other.name for other in imported_files(path) if level(other) > level(path)] == []


LIBRARY = """
import rteafor, sys
summarizer = rteafor.load(sys.argv[1])
log = rteafor.finetune(summarizer, [("The mill shut.", "Mill")] * 4, steps=2, beta=0.4)
summarizer.save("mine")
assert rteafor.load("mine").summarize(["The mill"]) == summarizer.summarize(["The mill"])
rteafor.export(rteafor.untrained([("The mill shut.", "Mill")]), "exported")
print(len(log), rteafor.rouge(["a b"], ["a c"])["rouge1"])
"""


def test_the_five_files_are_a_whole_program(script, hf_folders, tmp_path):
    for name in FIVE:
        shutil.copy(tiny.ROOT / name, tmp_path)
    out, err = script("-c", LIBRARY, hf_folders["bart"], PYTHONPATH="").communicate()
    assert out.strip() == "2 50.0", err


@pytest.mark.filterwarnings("ignore:Lowering")
def test_the_readmes_example(hf_folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [example] = pages.blocks("README.md", "python")
    example = example.replace('"facebook/bart-base"', repr(str(hf_folders["bart"])))
    names = {"pairs": tiny.pairs(4), "documents": ["The mill", "The bridge"]}
    names |= {"held_out": tiny.pairs(2), "references": ["A mill", "A bridge"]}
    exec(example.replace("steps=200", "steps=2"), names)
    assert len(names["log"]) == len(names["summaries"]) == 2
    assert Path("mine/model.safetensors").exists()


def test_the_library_pages_example(hf_folders, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for split in "train", "validation", "test":
        tiny.write_jsonl(tmp_path / f"{split}.jsonl", list(map(tiny.record, range(4))))
    [example] = pages.blocks("docs/library.md", "python")
    example = example.replace('"facebook/bart-base"', repr(str(hf_folders["bart"])))
    exec(example.replace("steps=200", "steps=2"), {})
    assert "rougeLsum" in capsys.readouterr().out
    assert tiny.transformers.AutoModelForSeq2SeqLM.from_pretrained("mine-hf").config.d_model == 24


@pytest.mark.skipif(not shutil.which("make"), reason="this system has no make")
def test_make_does_not_trust_half_a_venv(tmp_path):
    def make(*words):
        return subprocess.run(["make", *words], cwd=tmp_path, capture_output=True, text=True)

    for name in "Makefile", "pyproject.toml", "constraints.txt":
        shutil.copy(tiny.ROOT / name, tmp_path)
    without_pip = tmp_path / "python"
    without_pip.write_text(f'#!/bin/sh\n"{sys.executable}" -m venv --without-pip .venv; exit 1\n')
    without_pip.chmod(0o755)
    for _ in range(2):
        done = make("demo", f"PYTHON={without_pip}")
        assert done.returncode and "install python3-venv" in done.stderr
    assert (tmp_path / ".venv/bin/python").exists()

    planned = make("-n", "demo", "TORCH=cu126").stdout
    assert planned.index("-m venv") < planned.index("whl/cu126") < planned.index("-e ")
    assert "--quiet" not in planned
