from pathlib import Path

import pytest


@pytest.mark.extras
def test_the_notebook_runs_from_top_to_bottom(trained, tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(Path(__file__).parents[2] / "experiments/analysis.ipynb", as_version=4)
    form = next(cell for cell in notebook.cells if "@param" in cell.source)
    form.source += f"\nRUN, SENTENCE = {str(trained)!r}, '3 1 4'"
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = [output.get("data", {}) for output in outputs]
    printed = "".join(output.get("text", "") for output in outputs).splitlines()
    assert "d b e" in printed and any(line.split()[:2] == ["Schwester", "sister"] for line in printed)
    assert sum("image/png" in data for data in shown) == 10
    assert sum("<aiayn-attention" in data.get("text/html", "") for data in shown) == 2
    differences = [float(line.split()[-1]) for line in printed if line.startswith("Largest difference")]
    assert len(differences) == 2 and max(differences) < 1e-3
