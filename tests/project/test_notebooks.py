"""The notebooks run, and are stored with their outputs."""

import os
from pathlib import Path

import pytest

import meshpar

ROOT = Path(__file__).parents[2]


def kinds_of_output(notebook):
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    return [
        {kind for out in cell.outputs for kind in out.get("data", [out.get("name")])} - {"stderr"} for cell in cells
    ]


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs_and_is_stored_with_its_outputs(path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("PYTHONPATH", str(Path(meshpar.__file__).parent.parent), prepend=os.pathsep)
    notebook = nbformat.read(path, as_version=4)
    stored = kinds_of_output(notebook)
    nbclient.execute(notebook, cwd=path.parent, timeout=300)
    assert kinds_of_output(notebook) == stored and any("text/html" in kinds for kinds in stored)
