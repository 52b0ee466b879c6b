"""Not in the paper: relative positions, as a learned bias on attention scores (Raffel et al., 2020)."""

import dataclasses

import numpy as np
from flax import nnx
from jaxtyping import Int

from aiayn.config.schema import ModelConfig
from aiayn.model.visibility import Visibility

BUCKETS = 32
FURTHEST = 128  # from here on, all distances are alike


def buckets(causal: bool) -> Int[np.ndarray, "offset"]:
    """For each offset of a key from its query, from -FURTHEST to FURTHEST. Near ones have a bucket each."""
    offsets = np.arange(-FURTHEST, FURTHEST + 1)
    count = BUCKETS if causal else BUCKETS // 2
    distance, near = np.maximum(-offsets, 0) if causal else abs(offsets), count // 2
    far = near + (np.log2(np.maximum(distance, near) / near) / np.log2(FURTHEST / near) * (count - near)).astype(int)
    return np.where(distance < near, distance, np.minimum(far, count - 1)) + (0 if causal else count * (offsets > 0))


class RelativePositions(nnx.Module):
    """One table serves all the layers of a stack."""

    def __init__(self, config: ModelConfig, causal: bool, rngs: nnx.Rngs) -> None:
        self.causal = causal
        self.bias = nnx.Param(nnx.initializers.normal(config.d_model**-0.5)(rngs.params(), (BUCKETS, config.num_heads)))

    def __call__(self, visible: Visibility) -> Visibility:
        return dataclasses.replace(visible, bias=self.bias[...][buckets(self.causal)].T)
