"""Not in the paper: rotary positions (Su et al., 2021), under which a score depends only on the key's offset."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from aiayn.model.embedding import sinusoids
from aiayn.model.visibility import Visibility


def rotated(x: Float[Array, "B H T K"], visible: Visibility) -> Float[Array, "B H T K"]:
    """Dimensions i and i + K/2 turn together, by the i-th angle of section 3.5."""
    positions, length = visible.clock()
    table = sinusoids(length, x.shape[-1])
    sin, cos = (jnp.asarray(table[:, odd::2])[positions][:, None] for odd in (0, 1))
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
