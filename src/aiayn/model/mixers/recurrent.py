"""A recurrent layer (Table 1): the gated recurrent unit of Cho et al. (2014), in the form that cuDNN gave it."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from aiayn import sharding
from aiayn.config.schema import ModelConfig
from aiayn.model.mixers.stateful import Stateful
from aiayn.model.parts import Linear
from aiayn.model.visibility import Segments


class GRU(Stateful):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.d_model = config.d_model
        self.input = Linear(config.d_model, 3 * config.d_model, config.bias, rngs)
        self.recurrent = Linear(config.d_model, 3 * config.d_model, config.bias, rngs)
        self.output = Linear(config.d_model, config.d_model, config.bias, rngs)

    def _next(self, state: Float[Array, "... D"], inputs: Float[Array, "... 3*D"]) -> Float[Array, "... D"]:
        reset, update, new = jnp.split(inputs, 3, axis=-1)
        own_reset, own_update, own_new = jnp.split(self.recurrent(state.astype(inputs.dtype)), 3, axis=-1)
        new = jnp.tanh(new + jax.nn.sigmoid(reset + own_reset) * own_new)
        return new + jax.nn.sigmoid(update + own_update) * (state - new)

    def _states(self, inputs: Float[Array, "B T 3*D"], continues: Bool[Array, "B T"]) -> Float[Array, "B T D"]:
        def advance(state: Array, token: tuple[Array, Array]) -> tuple[Array, Array]:
            state = self._next(state * token[1][:, None], token[0])
            return state, state.astype(inputs.dtype)

        start = jnp.zeros((len(inputs), self.d_model))
        return jax.lax.scan(advance, start, (inputs.swapaxes(0, 1), continues.T))[1].swapaxes(0, 1)

    def whole(self, x: Float[Array, "B T D"], segments: Segments) -> Float[Array, "B T D"]:
        return self.output(sharding.on_own_rows(GRU._states)(self, self.input(x), segments.reaches(-1)))

    def state(self) -> Float[Array, "D"]:
        return jnp.zeros(self.d_model)

    def step(self, state: Float[Array, "B beam D"], x: Float[Array, "B beam D"]) -> tuple[Array, Array]:
        state = self._next(state, self.input(x))
        return state, self.output(state.astype(x.dtype))
