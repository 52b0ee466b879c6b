import jax
import numpy as np
import pytest

import aiayn
from aiayn.decoding.sampling import Sampling

PROBABILITIES = np.array([0.1, 0.5, 0.0, 0.15, 0.25])


@pytest.mark.parametrize(
    ("sampling", "odds"),
    [
        (Sampling(), PROBABILITIES),
        (Sampling(temperature=0.5), PROBABILITIES**2),
        (Sampling(top_k=3), [0, 0.5, 0, 0.15, 0.25]),
        (Sampling(top_k=99, top_p=0.7), [0, 0.5, 0, 0, 0.25]),
        (Sampling(top_p=0.0), [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_as_often_as_they_should_be(sampling, odds):
    seeds, logits = np.stack([np.zeros(20_000, int), np.arange(20_000)], axis=1), jax.numpy.log(PROBABILITIES)
    counts = np.bincount(jax.vmap(sampling.draw, (None, 0, None))(logits, seeds, 0), minlength=5)
    np.testing.assert_allclose(counts / counts.sum(), np.divide(odds, sum(odds)), atol=0.012)
    assert not counts[np.equal(odds, 0)].any()


def test_a_sample_is_decided_by_the_seed_and_the_lines_place(trained):
    model, lines = aiayn.load(trained), ["1 2 3 4"] * 4
    first = model.sample(lines, temperature=3)
    assert len(set(first)) > 1 and model.sample(lines, temperature=3, seed=1) != first
    assert model.sample(["", "5", *lines[2:]], temperature=3)[2:] == first[2:]
