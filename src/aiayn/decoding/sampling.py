"""Drawing each token at random, where a search would take the best."""

from dataclasses import dataclass
from typing import Annotated

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from aiayn.config.schema import CountOrZero, Range


@dataclass(frozen=True)
class Sampling:
    temperature: Annotated[float, Range(1e-6, 1e6)] = 1.0
    top_k: CountOrZero = 0  # 0 keeps all
    top_p: Annotated[float, Range(0, 1, closed=True)] = 1.0

    def draw(self, logits: Float[Array, "W"], seed: Int[Array, "2"], position: Int[Array, ""]) -> Int[Array, ""]:
        """Among the `top_k` likeliest tokens, and of those the fewest that hold `top_p` of the probability."""
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed[0]), seed[1]), position)
        logits, tokens = logits / self.temperature, jnp.arange(len(logits))
        if self.top_k or self.top_p < 1:
            logits, tokens = jax.lax.top_k(logits, min(self.top_k or len(logits), len(logits)))
        probabilities = jax.nn.softmax(logits)
        cumulative = probabilities.cumsum()
        if self.top_p < 1:
            cumulative = jnp.cumsum(probabilities * ((cumulative - probabilities < self.top_p) | (tokens == tokens[0])))
        # Rounding in a long sum must not let through a token that is ruled out.
        passed = (cumulative > jax.random.uniform(key) * cumulative[-1]) & (probabilities > 0)
        return tokens[jnp.where(passed.any(), passed.argmax(), probabilities.argmax())]
