import re
import tomllib

import nbformat
import pytest
import yaml
from samples import ROOT

from analysis_utils import gemm
from analysis_utils.files.paths import bundled_runs

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def test_conda_and_pip_ask_for_the_same_packages():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    conda = yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"]
    assert set(declared) <= {
        str(line).replace("matplotlib-base", "matplotlib").replace("_", "-") for line in conda
    }
    pinned = re.findall(r"^([\w-]+)==", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    assert {line.partition(">")[0] for line in declared} <= set(pinned)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_notebooks_name_our_kernel_and_store_outputs_to_compare(path):
    notebook = nbformat.read(path, as_version=4)
    assert notebook.metadata.kernelspec.name == "analysis-utils"
    assert sum(len(cell.get("outputs", [])) for cell in notebook.cells) >= 1


def test_the_wheel_has_a_notice_on_every_bundled_run_and_profile():
    build = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    assert "NOTICE" in build["targets"]["wheel"]["force-include"]
    named = set(re.findall(r"[\w-]+", (ROOT / "NOTICE").read_text()))
    assert {*bundled_runs(), *gemm.profiles().name} <= named
