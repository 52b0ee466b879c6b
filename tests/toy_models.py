"""Models and batches small enough for tests."""

import dataclasses
import functools

import jax
import numpy as np

from aiayn.batch import Batch, in_rows, one_to_a_row
from aiayn.config.schema import ComputeConfig, ModelConfig
from aiayn.model.weights import Architecture

VOCAB, EOS = 23, 0
WORD_STARTS = tuple(range(2, VOCAB, 2))
SMALL = ModelConfig(num_layers=2, d_model=16, d_ff=24, num_heads=2, d_k=8, d_v=8)
VARIANTS = {
    "paper": {},
    "pre_norm_learned": {"norm": "pre", "positions": "learned", "max_positions": 128},
    "next_word": {"next_word": True},
    "like_t5": {"norm": "pre", "norm_type": "rms", "positions": "relative", "bias": False, "start_token": 1},
    "own_head_sizes": {"num_heads": 4, "d_k": 3, "d_v": 5},
    "window": {"mixer": "window", "window": 2, "num_layers": 1},
    "convolution": {"mixer": "convolution"},
    "recurrent": {"mixer": "recurrent", "num_layers": 1},
    "ssm": {"mixer": "ssm", "num_layers": 1},
    "hybrid_shallow_decoder": {"mixer": "convolution", "kernel_size": 5, "attention_every": 2, "num_decoder_layers": 1},
    "rotary_grouped_swiglu": {"positions": "rotary", "num_heads": 4, "num_kv_heads": 2, "feed_forward": "swiglu"},
    "experts": {"num_experts": 4, "num_layers": 1},
}


@functools.cache
def toy_model(variant="paper", vocab=VOCAB, **compute):
    """An architecture and its weights. Noise takes biases and norms off 0 and 1, where a mistake would not show."""
    architecture = Architecture(
        dataclasses.replace(SMALL, **VARIANTS[variant]), vocab, ComputeConfig(**compute), WORD_STARTS
    )
    rng = np.random.default_rng(0)
    weights = {
        name: np.float32(name.endswith("scale") + rng.normal(0, 0.25, x.shape))
        for name, x in architecture.shapes.items()
    }
    return architecture, jax.device_put(weights)


def sentences(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [np.array([*rng.integers(2, VOCAB, length - 1), EOS], np.int32) for length in lengths]


def separate(sources, targets, rows=None, length=12):
    return Batch(*(one_to_a_row(side, rows or len(side), length) for side in (sources, targets)))


def packed(rows, length):
    """`rows` holds a list of sentences for each row."""
    return in_rows(rows, len(rows), length)


def assert_close(actual, expected, atol=1e-5, rtol=1e-4):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=atol, rtol=rtol, err_msg=str(path), equal_nan=False)
