"""Every variant through a whole run. Its equivalences are tested in model/, decoding/ and training/."""

import re
import typing

import jax
import numpy as np
import pytest
from flax import nnx
from toy_models import SMALL, VARIANTS, assert_close
from toys import saved_weights, toy_config

import aiayn
from aiayn.config import files
from aiayn.config.schema import ModelConfig
from aiayn.experiment import run_experiment
from aiayn.model.visibility import Segments
from aiayn.runs.run import Run
from aiayn.sweeps import read_experiment

NEW = list(VARIANTS)[5:]


@pytest.mark.parametrize("key", ["mixer", "feed_forward", "positions"])
def test_every_choice_is_among_the_tested_variants(key):
    tested = {settings.get(key, getattr(ModelConfig, key)) for settings in VARIANTS.values()}
    assert tested == set(typing.get_args(typing.get_type_hints(ModelConfig)[key]))


def test_the_rows_of_the_sweep_are_valid_and_differ_in_their_model_alone():
    experiment = read_experiment(files.BUNDLED.parent / "experiments/variants.py")
    configs = [files.load(experiment.config, row.overrides) for row in experiment.rows.values()]
    assert len({x.model for x in configs}) == len(configs) and len({(x.data, x.train) for x in configs}) == 1


def test_the_manuals_example_steps_as_it_trains():
    example, manual = {}, (files.BUNDLED.parent / "docs/variants.md").read_text()
    exec(re.search("```python(.*?)```", manual, re.S)[1], example)
    mixer, x = example["Average"](SMALL, nnx.Rngs(0)), np.float32(np.random.default_rng(0).normal(size=(1, 5, 16)))
    ids, state, stepped = np.array([[1, 1, 2, 2, 2]]), mixer.state(), []
    for place in (2, 3, 4):
        state, y = mixer.step(state, x[0, place])
        stepped.append(y)
    assert_close(jax.jit(mixer.whole)(x, Segments(ids, ids))[0, 2:], np.array(stepped))


@pytest.mark.extras
@pytest.mark.parametrize("variant", NEW)
def test_a_variant_trains_resumes_loads_and_shows_its_attention(variant, corpus, tmp_path):
    settings = {"model.num_layers": 2, "data.test": ""} | {f"model.{k}": x for k, x in VARIANTS[variant].items()}
    run_experiment(toy_config(corpus, settings | {"train.steps": 10}), tmp_path / "whole")
    for steps in (5, 10):
        results = run_experiment(toy_config(corpus, settings | {"train.steps": steps}), tmp_path / "parts")
    assert_close(saved_weights(tmp_path / "parts", 10), saved_weights(tmp_path / "whole", 10), atol=0, rtol=0)

    model, run = aiayn.load(tmp_path / "parts"), Run(tmp_path / "parts")
    sources, references = (run.translations("dev", role) for role in ("source", "reference"))
    assert model.translate(sources) == run.translations("dev", "hypothesis")
    scores = [x for line in model.score_tokens(sources, references) for _, x in line]
    assert np.exp(-np.mean(scores)) == pytest.approx(results["dev"]["perplexity"], rel=1e-4)
    assert ("expert_load_max" in model.curves) == (variant == "experts")

    maps, attending = model.attention("3 1 4", "d b e"), model.config.model.attending
    assert [len(maps.labelled(kind)[0]) for kind in attending] == list(map(len, attending.values()))
    assert "Cross-attention" in maps.to_html()
    kind = "encoder" if attending["encoder"] else "cross"
    name = kind, 0, model.config.model.num_heads - 1
    head = model.head(name, "3 1 4", "d b e")
    assert_close(head.weights @ head.value, head.output)
    assert model.without_heads([name]).score(sources, references) != model.score(sources, references)
