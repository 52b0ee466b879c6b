import csv
import json
import shutil

import pytest
from scipy import stats
from toys import aiayn

from aiayn.errors import UserError
from aiayn.sweeps import results, table

AWKWARD = "=a|b_$x$ & <i>"


@pytest.fixture(scope="module")
def folder(trained, tmp_path_factory):
    """Copies of one run, edited to stand for others."""
    folder = tmp_path_factory.mktemp("runs")

    def copy(name, seed, d_ff, bleu):
        run = shutil.copytree(trained, folder / name, ignore=shutil.ignore_patterns("checkpoints"))
        config, scores = (json.loads((run / file).read_text()) for file in ("config.json", "results.json"))
        config["seed"], config["model"]["d_ff"], scores["dev"]["bleu"] = seed, d_ff, bleu
        (run / "config.json").write_text(json.dumps(config))
        (run / "results.json").write_text(json.dumps(scores))
        return run

    for seed, bleu in enumerate([20.0, 21.0, 22.5]):
        copy(f"base/seed_{seed}", seed, 32, bleu)
    (copy("narrow", 0, 8, 12.0) / "translations/dev.hypothesis.txt").write_text("a b c\n" * 9)
    (copy(AWKWARD, 0, 64, 0.0) / "results.json").unlink()
    return folder


def test_seeds_are_pooled_and_rows_are_tested_against_the_baseline(folder):
    base, unfinished, narrow = table.records(results.collect([str(folder)], None, "base")[0])
    assert (base["runs"], base["bleu"], base["bleu_deviation"]) == pytest.approx((3, 21.1667, 1.2583), abs=1e-4)
    assert narrow["bleu_p_seeds"] == pytest.approx(stats.ttest_ind([12.0], [20.0, 21.0, 22.5]).pvalue)
    assert narrow["change"] == "d_ff 8" and narrow["p_paired"] < 0.01 and base["p_paired"] is None
    assert unfinished["finished"] == 0 and unfinished["bleu"] > 90 and unfinished["p_paired"] is None
    assert unfinished["parameters"] - base["parameters"] == 2 * 32 * (2 * 32 + 1)


def test_names_stay_text_in_every_format(folder, tmp_path):
    records = table.records(results.collect([str(folder)], None, None)[0])
    assert next(csv.DictReader(table.as_csv(records).splitlines()))["row"] == f"'{AWKWARD}"
    assert r"=a\|b\_\$x\$ \& \<i\>" in table.as_text(records, "markdown")
    assert r"b\_\$x\$ \&" in table.as_text(records, "latex") and r"21.17 $\pm$ 1.26" in table.as_text(records, "latex")
    assert "0 of 1, at step 400" in aiayn("report", f"--workdir={folder}", f"--plot={tmp_path / 'x.svg'}").stdout
    assert "Oblique" not in (tmp_path / "x.svg").read_text()  # as mathematics would be set


def test_a_folder_with_no_run_is_refused(tmp_path):
    with pytest.raises(UserError, match="found no run"):
        results.collect([str(tmp_path)], None, None)


def test_two_sweeps_with_a_row_of_the_same_name_keep_their_seeds_together(folder, tmp_path):
    other = shutil.copytree(folder / "base", tmp_path / "base").parent
    rows, _ = results.collect([str(folder), str(other)], None, None)
    assert [(row.name, len(row.runs)) for row in rows if "base" in row.name] == [("base", 3), (f"{other}/base", 3)]
