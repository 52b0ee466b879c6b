import functools
from pathlib import Path

import jax
import numpy as np
import pytest
from toy_models import VOCAB, sentences, separate

from aiayn import sharding
from aiayn.config import files
from aiayn.config.schema import Config, TrainConfig
from aiayn.model.weights import Architecture
from aiayn.sweeps import read_experiment
from aiayn.sweeps.trials import expand
from aiayn.training.step import Inputs, Trainer

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
# At tensor2tensor's 40,960 embedding rows. The paper prints no count for learned positions.
PARAMETERS = {
    **dict.fromkeys(["base", "a_heads_1", "a_heads_4", "a_heads_16", "a_heads_32"], 65_110_016),
    "b_dk_16": 58_018_304,
    "b_dk_32": 60_382_208,
    "c_layers_2": 35_684_352,
    "c_layers_4": 50_397_184,
    "c_layers_8": 79_822_848,
    "c_dmodel_256": 27_848_704,
    "c_dmodel_1024": 167_944_192,
    "c_dff_1024": 52_514_816,
    "c_dff_4096": 90_300_416,
    **dict.fromkeys(["d_dropout_0", "d_dropout_02", "d_smoothing_0", "d_smoothing_02"], 65_110_016),
    "e_learned_positions": 65_110_016 + 1024 * 512,
    "big": 218_300_416,
}


@pytest.mark.parametrize("row", PARAMETERS)
def test_a_row_has_the_papers_parameters_and_protocol(row):
    config = files.load(f"table3:{row}")
    assert Architecture(config.model, 40_960).parameters == PARAMETERS[row]
    assert (config.train.average, config.data.test, config.train.steps) == (1, "", 300_000 if row == "big" else 100_000)


@pytest.mark.parametrize(("name", "count"), [("table2", 4), ("table3", 22), ("table3_multi30k", 22)])
def test_the_bundled_experiments_expand_to_distinct_trials(name, count):
    trials = expand(read_experiment(EXPERIMENTS / f"{name}.py"), "runs", [], {})
    assert len({trial.config for trial in trials}) == count
    assert name == "table2" or list(dict.fromkeys(trial.name.split("/")[0] for trial in trials)) == list(PARAMETERS)


@pytest.mark.extras
@pytest.mark.parametrize("row", PARAMETERS)
def test_every_row_takes_a_step_once_narrowed(row):
    flags = {"model.num_layers": 1, "train.warmup_steps": 1}
    config = expand(read_experiment(EXPERIMENTS / "table3_multi30k.py"), "runs", [row], flags)[0].config
    assert first_step(config.model, config.train.label_smoothing)


@functools.cache
def first_step(model, smoothing):
    """Whether it moves every matrix, with a finite loss."""
    config = Config(model=model, train=TrainConfig(label_smoothing=smoothing, warmup_steps=1))
    trainer = Trainer(config, Architecture(model, VOCAB), sharding.make_mesh(config.mesh))
    rng = np.random.default_rng(0)
    before = {name: np.float32(rng.normal(0, 0.2, x.shape)) for name, x in trainer.architecture.shapes.items()}
    batch = jax.tree.map(lambda x: x[None], separate(sentences([5]), sentences([7])))
    inputs = Inputs(batch, np.zeros((1, 1), np.int32), np.zeros(1, bool))
    state, metrics = trainer.step(trainer.initial_state(jax.tree.map(np.copy, before)), inputs, 0, 1)
    moved = [not np.array_equal(state.weights[name], x) for name, x in before.items() if x.ndim == 2]
    return np.isfinite(metrics.sums.loss) and all(moved)
