"""Several models that share a vocabulary, as one whose probabilities are the mean of theirs."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from aiayn.batch import Batch, Sentences
from aiayn.model.transformer import Transformer
from aiayn.model.visibility import Ancestry
from aiayn.model.weights import Architecture, Weights


def _log_mean(log_probabilities: list[Array]) -> Array:
    return functools.reduce(jnp.logaddexp, log_probabilities) - math.log(len(log_probabilities))


@dataclass(frozen=True)
class Ensemble:
    """It has the methods of a Transformer that decoding calls."""

    members: list[Transformer]

    def encode(self, source: Sentences) -> list[Any]:
        return [model.encode(source) for model in self.members]

    def empty_cache(self, ancestry: Ancestry) -> list[Any]:
        return [model.empty_cache(ancestry) for model in self.members]

    def step(self, memories: list[Any], caches: list[Any], *beams: Any) -> tuple[Array, list[Any]]:
        steps = [model.step(*own, *beams) for model, *own in zip(self.members, memories, caches, strict=True)]
        return _log_mean([jax.nn.log_softmax(logits) for logits, _ in steps]), [cache for _, cache in steps]

    def log_probabilities(self, batch: Batch) -> Array:
        return _log_mean([model.log_probabilities(batch) for model in self.members])


@dataclass(frozen=True)
class Architectures:
    """To an Ensemble what an Architecture is to a Transformer. Each weight's name begins with its member's number."""

    members: tuple[Architecture, ...]

    @staticmethod
    def joined(weights: list[Weights]) -> Weights:
        return {f"{number}/{name}": x for number, own in enumerate(weights) for name, x in own.items()}

    @property
    def shapes(self) -> Weights:
        return self.joined([member.shapes for member in self.members])

    @property
    def parameters(self) -> int:
        return sum(member.parameters for member in self.members)

    @property
    def dtype(self) -> Any:
        return self.members[0].dtype

    def bind(self, weights: Weights) -> Ensemble:
        numbered = enumerate(self.members)
        return Ensemble(
            [member.bind({name: weights[f"{n}/{name}"] for name in member.shapes}) for n, member in numbered]
        )


Decoder = Architecture | Architectures
