import json
import subprocess
import sys

import pytest
from sacrebleu import corpus_bleu
from toys import aiayn

from aiayn.data.text import read_lines
from aiayn.evaluation import bleu


def test_the_papers_bleu_tokenises_and_splits_german_compounds_in_one_pass():
    hypothesis, reference = "„Die a-b-c Nord-Süd-Bahn fährt heute“.", '"Die a-b-c Nord-Ost-Bahn fährt heute".'
    tokens = "&quot; Die a ##AT##-##AT## b-c Nord ##AT##-##AT## {} ##AT##-##AT## Bahn fährt heute &quot; ."
    expected = corpus_bleu([tokens.format("Süd")], [[tokens.format("Ost")]], tokenize="none", force=True).score
    assert bleu.paper_bleu([hypothesis], [reference], "de")["paper_bleu"] == expected
    assert bleu.paper_bleu([hypothesis], [reference], "fr")["paper_bleu"] < expected


def test_a_system_is_no_different_from_itself():
    lines = [f"the cat sat on mat {n}" for n in range(20)]
    assert bleu.paired_test(lines[::-1], lines[::-1], lines)["p_value"] == 1


@pytest.mark.extras
def test_intervals_and_the_paired_test_equal_sacrebleus_own_command(real_data, tmp_path):
    names = {"reference": "reference", "baseline": "bergamot-2021", "hypothesis": "marian-2021"}
    for role, name in names.items():
        (tmp_path / role).write_text("\n".join(read_lines(real_data / f"system-outputs/{name}.de.gz")) + "\n")
    flags = [f"--{role}={role}" for role in names]
    ours = json.loads(aiayn("evaluate", *flags, "--interval", "--paper_bleu=de", "--json", cwd=tmp_path).stdout)
    command = [sys.executable, "-m", "sacrebleu", "reference", "-i", "baseline", "hypothesis", "-q"]
    randomised, resampled = (
        json.loads(subprocess.check_output([*command, test], cwd=tmp_path))[1]["BLEU"]
        for test in ("--paired-ar", "--paired-bs")
    )
    assert (ours["p_value"], ours["bleu_interval"]) == pytest.approx((randomised["p_value"], resampled["ci"]), rel=1e-3)
    assert 0.5 < ours["paper_bleu"] - ours["bleu"] < 2  # published gaps for English-German are 0.7 to 1.5
