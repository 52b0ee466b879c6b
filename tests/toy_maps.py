"""Attention maps that need no model."""

import numpy as np

from aiayn.analysis.maps import AttentionMaps

HOSTILE = [
    "</script>",
    "<!--",
    "<script>",
    "<b>",
    "$x$",
    r"$\frac$",
    "▁Brücke",
    "<0xC3>",
    "&amp;",
    "\"'>",
    "_x",
    "</s>",
]


def tokens(count, stem):
    return [f"▁{stem}{index}" for index in range(count - 1)] + ["</s>"]


def toy_maps(source=7, target=5, layers=(2, 3), heads=4):
    """Random weights. A side is its tokens or their number; `layers` are the encoder's and the decoder's."""
    source = tokens(source, "s") if isinstance(source, int) else source
    target = tokens(target, "t") if isinstance(target, int) else target
    rng = np.random.default_rng(0)

    def weights(depth, queries, keys, mask=lambda x: x):
        scores = mask(rng.random((depth, heads, len(queries), len(keys)), np.float32) ** 8 + 1e-6)
        return scores / scores.sum(-1, keepdims=True)

    encoder, decoder = weights(layers[0], source, source), weights(layers[1], target, target, np.tril)
    return AttentionMaps(encoder, decoder, weights(layers[1], target, source), source, target)
