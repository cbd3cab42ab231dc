"""Runs the notebooks in an empty folder, and checks the story that each tells."""

import os
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "experiments" / "notebooks"
NOTEBOOKS = {path.stem: nbformat.read(path, 4) for path in sorted(FOLDER.glob("*.ipynb"))}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """By notebook. One kernel serves them all, so that JAX is imported once."""
    cells = {name: nbformat.from_dict(notebook).cells for name, notebook in NOTEBOOKS.items()}
    joined = nbformat.v4.new_notebook()
    for name, own in cells.items():
        for cell in own:
            cell.id = f"{name}-{cell.id}"
        joined.cells += [nbformat.v4.new_code_cell("%reset -f"), *own]
    folder = str(tmp_path_factory.mktemp("notebooks"))
    settings = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "IPYTHONDIR": folder}
    NotebookClient(joined, kernel_name="python3").execute(cwd=folder, env=os.environ | settings)
    return {
        name: [output for cell in own for output in cell.get("outputs", [])]
        for name, own in cells.items()
    }


def shown(outputs, kind):
    return [output.data[kind] for output in outputs if kind in output.get("data", {})]


def printed(outputs, title):
    text = "".join(output.text for output in outputs if output.get("name") == "stdout")
    return [float(number) for number in re.findall(rf"^{title}: (\S+)", text, re.MULTILINE)]


def test_they_are_stored_without_outputs():
    assert len(NOTEBOOKS) == 3
    for notebook in NOTEBOOKS.values():
        nbformat.validate(notebook)
        assert not any(cell.get("outputs") for cell in notebook.cells)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tables", "plots"),
    [("1_attack_your_model", 2, 2), ("2_read_a_verdict", 3, 0), ("3_write_a_detector", 1, 2)],
)
def test_tables_and_pictures_appear(outputs, name, tables, plots):
    pages = shown(outputs[name], "text/html")
    assert sum("<table" in page for page in pages) == tables
    assert "data:image/png" in pages[0]
    assert len(shown(outputs[name], "image/png")) == plots


@pytest.mark.slow
def test_the_attack_lowers_the_accuracy(outputs):
    own = outputs["1_attack_your_model"]
    assert printed(own, "accuracy under attack")[0] < 0.7 < 0.85 < printed(own, "clean accuracy")[0]


@pytest.mark.slow
def test_the_verdict_sees_through_the_rounding(outputs):
    own = outputs["2_read_a_verdict"]
    assert printed(own, "accuracy on them")[0] < 0.4 < 0.8 < printed(own, "accuracy under PGD")[0]
    assert printed(own, "largest change")[0] <= 0.12
    assert any("untested, not robust" in output.get("text", "") for output in own)
    assert "WARN (gradients)" in shown(own, "text/html")[0]


@pytest.mark.slow
def test_the_detector_falls_only_to_the_adaptive_attack(outputs):
    own = outputs["3_write_a_detector"]
    assert printed(own, "flagged") == [1, 0]
    assert printed(own, "wrong and accepted")[0] > 0.8
    assert printed(own, "clean images flagged")[0] < 0.1
