"""The installed package, the import rules, and the README's example."""

import ast
import re
import shutil
import zipfile

import pages
import pytest
import tiny
import torch

FIVE = ["rteafor.py", "model.py", "data.py", "beam.py", "convert_weights.py"]
BESIDE_DECOYS = """
import sys
from importlib.metadata import distribution
from rteafor import mask_tokens, rteafor_loss
assert not {"datasets", "rouge_score", "transformers"} & sys.modules.keys()
assert "site" in sys.modules["rteafor"].__file__
commands = {entry.name: entry.load() for entry in distribution("rteafor").entry_points}
commands["rteafor-convert"]([sys.argv[1], "converted"])
commands["rteafor"](["--dataset", sys.argv[2], "--model", "converted", "--steps=1", "--max-len=5"])
assert "transformers" not in sys.modules
"""


def test_the_wheel_runs_beside_a_users_own_model_and_data(
    script, hf_folders, pairs_folder, tmp_path
):
    source = tmp_path / "source"
    shutil.copytree(tiny.ROOT / "app", source / "app")
    for name in *FIVE, "__init__.py", "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(tiny.ROOT / name, source)
    build = "import os, setuptools.build_meta as b; os.chdir('source'); b.build_wheel('..')"
    err = script("-c", build).communicate()[1]
    wheels = list(tmp_path.glob("*.whl"))
    assert wheels, err
    zipfile.ZipFile(wheels[0]).extractall(tmp_path / "site")
    assert {path.name.partition("-")[0] for path in (tmp_path / "site").iterdir()} == {"rteafor"}

    for decoy in "model", "data", "beam", "app", "convert_weights":
        (tmp_path / f"{decoy}.py").write_text("raise SystemExit('a decoy was imported')")
    words = "-c", BESIDE_DECOYS, hf_folders["bart"], pairs_folder
    process = script(*words, PYTHONPATH=str(tmp_path / "site"))
    out, err = process.communicate()
    assert process.returncode == 0 and "ROUGE-1" in out, err


@pytest.mark.parametrize("name", ["rteafor.py", "model.py", "data.py", "beam.py"])
def test_a_file_can_be_lifted_out_alone(name):
    top_level = ast.parse((tiny.ROOT / name).read_bytes()).body
    imported = {node.module for node in top_level if isinstance(node, ast.ImportFrom)}
    imported |= {a.name for node in top_level if isinstance(node, ast.Import) for a in node.names}
    assert "torch" in imported
    assert not {module.partition(".")[0] for module in imported} & {"app", *(f[:-3] for f in FIVE)}


def test_the_readmes_example_trains_a_hugging_face_model(hf_folders):
    readme = pages.read("README.md")
    [example] = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    names = {}
    torch.manual_seed(0)
    exec(example.replace('"facebook/bart-base"', repr(str(hf_folders["bart"]))), names)
    out = names["out"]
    assert out.kl > 0 and out.loss == out.nll + 0.04 * out.kl
    assert tiny.flat_gradient(names["model"]).norm() > 0
