"""The paper's configs, from archives to results, with the model and the run made small."""

import pytest
import tfds_stand_ins
from toys import aiayn

from aiayn.data.text import read_aligned
from aiayn.runs.run import Run

pytestmark = pytest.mark.extras


@pytest.mark.parametrize(("name", "target"), [("base_ende", "de"), ("big_enfr", "fr")])
def test_a_paper_config_trains_from_wmt14s_archives(real_data, tmp_path, name, target):
    small = {
        "model.num_layers": 1,
        "model.d_model": 16,
        "model.d_ff": 16,
        "model.num_heads": 1,
        "data.vocab_size": 2000,
    }
    small |= {"train.steps": 2, "train.tokens_per_step": 500, "decode.beam_size": 1, "decode.extra_length": 0}
    flags = [f"--config.{key}={value}" for key, value in small.items()]
    aiayn(f"--config={name}", *flags, cwd=tmp_path, env=tfds_stand_ins.wmt14_environment(tmp_path, real_data))
    run = Run(tmp_path / "runs" / name)
    assert (run.results["dev"]["lines"], run.results["test"]["lines"]) == (3000, 3003)
    files = (real_data / f"newstest-en{target}/newstest2014.{language}.gz" for language in ("en", target))
    pairs = zip(run.translations("test", "source"), run.translations("test", "reference"), strict=True)
    assert sorted(pairs) == sorted(zip(*read_aligned(*files), strict=True))
