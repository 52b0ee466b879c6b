"""The package as users get it, away from the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.extras


def test_quickstart_from_a_wheel_passes_90_bleu(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "wheel", *offline, Path(__file__).parents[1]], cwd=tmp_path, check=True)
    subprocess.run([*pip, "install", *offline, "--target=site", *tmp_path.glob("*.whl")], cwd=tmp_path, check=True)

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "XLA_FLAGS": ""}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    assert run(sys.executable, "-c", "from aiayn.config import files; print(files.BUNDLED)").startswith(str(tmp_path))
    assert "synthetic" in run("site/bin/aiayn", "train", "--config=quickstart")
    assert json.loads((tmp_path / "runs/quickstart/results.json").read_text())["test"]["bleu"] > 90
    run("site/bin/aiayn", "attention", "--workdir=runs/quickstart", "--text=A cat.", "--output=view.html")
    assert "customElements" in (tmp_path / "view.html").read_text()  # the wheel carries the viewer's script
