"""The optimiser and its schedule (section 5.3)."""

import jax.numpy as jnp
import optax

from aiayn.config.schema import Config
from aiayn.model.weights import Weights
from aiayn.training.muon import muon

BETA_1, BETA_2, EPSILON = 0.9, 0.98, 1e-9


def schedule(config: Config) -> optax.Schedule:
    """The learning rate after `count` updates. The paper counts steps from 1, so that is step `count + 1`."""
    train = config.train
    warmup = train.warmup_steps
    peak = train.learning_rate or (config.model.d_model * warmup) ** -0.5

    def rate(count: jnp.ndarray) -> jnp.ndarray:
        step = count + 1
        if train.schedule == "inverse_sqrt":  # equation 3, as a share of its peak
            return peak * jnp.minimum(step / warmup, (step / warmup) ** -0.5)
        return peak * jnp.minimum(step / warmup, (train.steps + 1 - step) / max(train.steps + 1 - warmup, 1))

    return rate


def make_optimizer(config: Config) -> optax.GradientTransformation:
    """Weight decay and Muon apply to the layers' matrices alone: not to embeddings, biases or norms."""
    rate, decay = schedule(config), config.train.weight_decay

    def matrices(weights: Weights) -> dict[str, bool]:
        return {name: name.endswith(".kernel") for name in weights}

    if config.train.optimizer == "adam":
        return optax.adamw(rate, BETA_1, BETA_2, EPSILON, weight_decay=decay, mask=matrices)
    return optax.partition(
        {"muon": muon(rate, decay), "adam": optax.nadam(rate, BETA_1, BETA_2)},
        lambda weights: {name: "muon" if chosen else "adam" for name, chosen in matrices(weights).items()},
    )
