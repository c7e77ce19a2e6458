"""The installed package, the import rules, and the README's example."""

import ast
import graphlib
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import import_module
from importlib.util import resolve_name
from operator import attrgetter
from pathlib import Path
from urllib.parse import quote

import pages
import pytest
import tiny
from packaging.requirements import Requirement

FIVE = ["rteafor.py", "model.py", "data.py", "beam.py", "convert_weights.py"]
BESIDE_DECOYS = """
import glob, rteafor, sys
from importlib.metadata import distribution
from rteafor import mask_tokens, rteafor_loss
assert not {"datasets", "rouge_score", "transformers"} & sys.modules.keys()
assert {"load", "finetune", "rouge", "export"} <= set(dir(rteafor)) and rteafor.untrained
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
rteafor.explain(summarizer, "The mill shut.", "Mill", max_len=5).save("page.html")
assert "transformers" not in sys.modules
"""


@pytest.mark.long
def test_the_wheel_runs_beside_a_users_own_model_and_data(
    script, hf_folders, pairs_folder, tmp_path
):
    source = tmp_path / "source"
    for name in "support", "extras", "experiments":
        shutil.copytree(tiny.ROOT / name, source / name)
    for name in *FIVE, "__init__.py", "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(tiny.ROOT / name, source)
    build = "import os, setuptools.build_meta as b; os.chdir('source'); b.build_wheel('..')"
    err = script("-c", build).communicate()[1]
    wheels = list(tmp_path.glob("*.whl"))
    assert wheels, err
    zipfile.ZipFile(wheels[0]).extractall(tmp_path / "site")
    assert {path.name.partition("-")[0] for path in (tmp_path / "site").iterdir()} == {"rteafor"}

    for decoy in "model", "data", "beam", "extras", "support", "convert_weights", "experiments":
        (tmp_path / f"{decoy}.py").write_text("raise SystemExit('a decoy was imported')")
    words = "-c", BESIDE_DECOYS, hf_folders["bart"], pairs_folder
    process = script(*words, PYTHONPATH=str(tmp_path / "site"))
    out, err = process.communicate()
    assert process.returncode == 0 and "ROUGE-1" in out and out.endswith("curves.png\n"), err


def imports(nodes, file):
    """The names, below `rteafor`, that these statements import. "" is rteafor.py itself."""
    package = ".".join(["rteafor", *file.relative_to(tiny.ROOT).parent.parts])
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for name in names:
            first, *parts = name.split(".")
            if first == "rteafor":
                while parts and not is_module(parts):
                    parts.pop()
                assert getattr(node, "level", 0) or not parts, "editors follow only relative ones"
                yield "/".join(parts)


def is_module(parts):
    path = tiny.ROOT.joinpath(*parts)
    return path.with_suffix(".py").is_file() or (path / "__init__.py").is_file()


def test_imports_run_one_way():
    """Every import counts, those for type checkers too. Only functions may reach for extras/."""
    graph = {}
    for path in [*map(tiny.ROOT.joinpath, FIVE), *tiny.ROOT.glob("support/*.py")]:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
        within = {inner for function in functions for inner in ast.walk(function)}
        assert not [x for x in imports(set(nodes) - within, path) if x.startswith("extras")], path
        name = path.relative_to(tiny.ROOT).with_suffix("").as_posix()
        graph[name] = {x for x in imports(nodes, path) if not x.startswith("extras")}
        assert "" not in graph[name], path
    assert graph["model"] == set() and "support/run" in graph["rteafor"]
    graphlib.TopologicalSorter(graph).prepare()  # it raises an error at a cycle
    assert not list(tiny.ROOT.glob("support/*/*.py"))
    for path in tiny.ROOT.glob("extras/**/*.py"):
        list(imports(ast.walk(ast.parse(path.read_bytes())), path))  # these are relative too


def test_the_map_of_a_run_names_what_is_there():
    header = ast.get_docstring(ast.parse(pages.read("rteafor.py")))
    stops = re.findall(r"^    (\w+) +([\w.]+) +([\w/]+)\.py ", header, re.MULTILINE)
    stops = [stop for stop in stops if stop[0] != "python"]
    assert len(stops) == 8
    for _, name, file in stops:
        module = import_module(f"rteafor.{file.replace('/', '.')}".removesuffix(".rteafor"))
        assert attrgetter(name)(module).__module__ == module.__name__


LIBRARY = """
import rteafor, sys
summarizer = rteafor.load(sys.argv[1])
log = rteafor.finetune(summarizer, [("The mill shut.", "Mill")] * 4, steps=2, beta=0.4)
summarizer.save("mine")
assert rteafor.load("mine").summarize(["The mill"]) == summarizer.summarize(["The mill"])
rteafor.export(summarizer, "exported")
print(len(log), rteafor.rouge(["a b"], ["a c"])["rouge1"])
"""


def test_the_library_needs_no_extras_and_a_users_own_model_does_not_shadow_ours(
    script, hf_folders, tmp_path
):
    shutil.copytree(tiny.ROOT / "support", tmp_path / "checkout/support")
    for name in FIVE:
        shutil.copy(tiny.ROOT / name, tmp_path / "checkout")
    (tmp_path / "model.py").write_text("raise SystemExit('a decoy was imported')")
    out, err = script("-c", LIBRARY, hf_folders["bart"], PYTHONPATH="checkout").communicate()
    assert out.strip() == "2 50.0", err


def test_the_readmes_example(hf_folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = pages.blocks("README.md", "python")[-1]
    example = example.replace('"facebook/bart-base"', repr(str(hf_folders["bart"])))
    names = {"pairs": tiny.pairs(4), "documents": ["The mill", "The bridge"]}
    names |= {"held_out": tiny.pairs(2), "references": ["A mill", "A bridge"]}
    exec(example.replace("steps=200", "steps=2"), names)
    assert len(names["log"]) == len(names["summaries"]) == 2
    assert Path("mine/model.safetensors").exists()


def test_the_library_pages_example(hf_folders, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for n, split in enumerate(["train", "validation", "test"]):
        tiny.write_jsonl(tmp_path / f"{split}.jsonl", map(tiny.record, range(n, 12, 3)))
    [example] = pages.blocks("docs/library.md", "python")
    example = example.replace('"facebook/bart-base"', repr(str(hf_folders["bart"])))
    exec(example.replace("steps=200", "steps=2"), {})
    assert "rougeLsum" in capsys.readouterr().out
    assert tiny.transformers.AutoModelForSeq2SeqLM.from_pretrained("mine-hf").config.d_model == 24


@pytest.fixture
def make(tmp_path):
    if not shutil.which("make"):
        pytest.skip("this system has no make")
    for name in "Makefile", "pyproject.toml", "constraints.txt":
        shutil.copy(tiny.ROOT / name, tmp_path)

    def run(*words):
        return subprocess.run(["make", *words], cwd=tmp_path, capture_output=True, text=True)

    return run


def write_python(path, version):
    """It claims that version to a `-c`, and only repeats any other command."""
    claim = f'exec "{sys.executable}" -c "import sys; sys.version_info = {version}; $2"'
    path.write_text(f'#!/bin/sh\n[ "$1" = -c ] && {claim}\necho "ran $*"\n')
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("version", [(3, 10, 12), (3, 15, 0)])
def test_make_refuses_a_python_that_cannot_install_our_versions(make, tmp_path, version):
    done = make("demo", f"PYTHON={write_python(tmp_path / 'python', version)}")
    assert done.returncode and "3.11 to 3.14" in done.stderr and "make demo PYTHON=" in done.stderr
    assert "ran" not in done.stdout and not (tmp_path / ".venv").exists()


@pytest.mark.parametrize("version", [(3, 10, 12), None, (3, 11, 0), (3, 14, 1)], ids=str)
def test_make_reuses_a_venv_only_if_its_python_will_do(make, tmp_path, version):
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/made").touch()
    if version:  # or else its Python has been uninstalled
        write_python(tmp_path / ".venv/bin/python", version)
    done = make("demo", f"PYTHON={sys.executable}")
    will_do = version in [(3, 11, 0), (3, 14, 1)]
    assert ("ran -m experiments.demo" in done.stdout) == will_do
    assert ("Delete .venv" in done.stderr) == (not will_do)


def test_make_does_not_trust_half_a_venv(make, tmp_path):
    without_pip = tmp_path / "python"
    without_pip.write_text(
        f'#!/bin/sh\n[ "$1" = -c ] && exit\n"{sys.executable}" "$@" --without-pip; exit 1\n'
    )
    without_pip.chmod(0o755)
    for _ in range(2):
        done = make("demo", f"PYTHON={without_pip}")
        assert done.returncode and "install python3-venv" in done.stderr
    assert (tmp_path / ".venv/bin/python").exists()

    planned = make("-n", "demo", "TORCH=cu126").stdout
    assert planned.index("-m venv") < planned.index("whl/cu126") < planned.index("-e ")
    assert "--quiet" not in planned


def write_wheel(index, name, version, needs=""):
    (index / name).mkdir(parents=True)
    info, file = f"{name}-{version}.dist-info", f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(index / name / file, "w") as wheel:
        about = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}"
        wheel.writestr(f"{info}/METADATA", about)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    (index / name / "index.html").write_text(f'<a href="{quote(file)}">{file}</a>')


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("make"), reason="this system has no make")
def test_torch_installs_from_an_index_that_lacks_our_other_versions(tmp_path):
    for name in "Makefile", "constraints.txt":
        shutil.copy(tiny.ROOT / name, tmp_path)
    version = re.search("torch==(.*)", pages.read("constraints.txt"))[1] + "+cu126"
    write_wheel(tmp_path / "index/cu126", "torch", version, "Requires-Dist: setuptools>=77\n")
    write_wheel(tmp_path / "index/cu126", "setuptools", "78.1.0")
    words = ".venv/torch-cu126", f"TORCH_INDEX={(tmp_path / 'index').as_uri()}"
    alone = {"PATH": os.environ["PATH"], "PIP_CONFIG_FILE": os.devnull, "PYTHON": sys.executable}
    done = subprocess.run(["make", *words], cwd=tmp_path, env=alone, capture_output=True, text=True)
    assert done.returncode == 0 and f"torch-{version}" in done.stdout, done.stderr


@pytest.mark.parametrize(("system", "allowed"), [("darwin", False), ("linux", True)])
def test_a_mac_needs_torch_2_12(system, allowed):
    needs = map(Requirement, tomllib.loads(pages.read("pyproject.toml"))["project"]["dependencies"])
    here = [x for x in needs if not x.marker or x.marker.evaluate({"sys_platform": system})]
    assert all("2.11.0" in x.specifier for x in here if x.name == "torch") == allowed


def test_no_numpy_is_allowed_that_pyarrow_refuses():
    """pyarrow 27 does not tell pip that it needs numpy 2, and fails only when it is imported."""
    needs = map(Requirement, tomllib.loads(pages.read("pyproject.toml"))["project"]["dependencies"])
    [numpy] = [need for need in needs if need.name == "numpy"]
    assert "1.26.4" not in numpy.specifier


def test_every_dependency_has_a_lowest_version():
    needs = map(Requirement, tomllib.loads(pages.read("pyproject.toml"))["project"]["dependencies"])
    assert [need.name for need in needs if ">=" not in str(need.specifier)] == []
