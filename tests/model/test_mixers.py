import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from toy_models import SMALL, assert_close

from aiayn.config.schema import ComputeConfig
from aiayn.model import variants
from aiayn.model.mixers import ssm
from aiayn.model.mixers.recurrent import GRU
from aiayn.model.rotary import rotated
from aiayn.model.visibility import Segments

scan = jax.jit(ssm.parallel_scan)


@given(st.sets(st.integers(1, 149), max_size=6), st.sampled_from([0.01, 1, 30]))
def test_the_parallel_scan_equals_the_plain_recurrence(starts, rate):
    rng, segments = np.random.default_rng(0), 1 + np.isin(np.arange(150), list(starts)).cumsum()
    decay, write, value, read = (np.float32(rng.normal(size=(150, *x))) for x in ((2,), (3,), (2, 4), (3,)))
    decay, h, expected = -rate * abs(decay), 0, []
    for t in range(150):
        h = np.exp(decay[t])[:, None, None] * h * (t not in starts) + write[t][:, None] * value[t][:, None]
        expected.append(read[t] @ h)
    found = scan(ssm.Terms(*(x[None] for x in (decay, write, value, read))), segments[None])
    assert_close(found[0], np.array(expected), atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "causal", "seen"),
    [
        ({"mixer": "window", "window": 2}, False, [4, 5, 6, 7, 8]),
        ({"mixer": "window", "window": 2}, True, [4, 5, 6]),
        ({"mixer": "convolution"}, False, [4, 6, 8]),  # the second layer's dilation is 2
        ({"mixer": "convolution"}, True, [2, 4, 6]),
        *[({"mixer": x}, False, list(range(1, 12))) for x in ("recurrent", "ssm")],
        *[({"mixer": x}, True, list(range(1, 7))) for x in ("recurrent", "ssm")],
        ({"mixer": "convolution", "attention_every": 2}, False, list(range(1, 12))),
    ],
)
def test_what_the_token_in_place_6_sees(settings, causal, seen):
    ids, config = jnp.array([[1, *[2] * 11, 3, 0]]), dataclasses.replace(SMALL, **settings)

    @jax.jit
    @jax.grad
    def reach(x):
        mixer = variants.mixer(config, ComputeConfig(), 1, causal, nnx.Rngs(0))
        return mixer.mix(x, Segments(ids, ids, causal), None, None)[0][0, 6].sum()

    assert np.flatnonzero(reach(np.float32(np.random.default_rng(0).normal(size=(1, 14, 16)))).any(-1)).tolist() == seen


@pytest.mark.extras
def test_the_recurrent_layer_is_pytorchs_gru():
    import torch

    ours, theirs = GRU(SMALL, nnx.Rngs(0)), torch.nn.GRU(16, 16, batch_first=True)
    for linear, name in ((ours.input, "ih_l0"), (ours.recurrent, "hh_l0")):
        linear.kernel[...] = getattr(theirs, f"weight_{name}").detach().numpy().T
        linear.bias[...] = getattr(theirs, f"bias_{name}").detach().numpy()
    x, ids = np.float32(np.random.default_rng(0).normal(size=(2, 9, 16))), jnp.ones((2, 9), int)
    assert_close(ours.whole(x, Segments(ids, ids)), ours.output(theirs(torch.tensor(x))[0].detach().numpy()))


def test_rotary_positions_multiply_by_a_complex_phase():
    x, ids = np.float32(np.random.default_rng(0).normal(size=(1, 2, 50, 8))), np.ones((1, 50), int)
    turned = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * np.arange(50)[:, None] * 10000 ** (-np.arange(4) / 4))
    assert_close(rotated(x, Segments(ids, ids)), np.concatenate([turned.real, turned.imag], axis=-1))
