"""Not in the paper: a parser's decoder is handed the word that it has reached, and need not learn to count."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from aiayn.batch import Sentences


class Words(NamedTuple):
    states: Float[Array, "B S D"]  # the encoder's output
    numbers: Int[Array, "B S"]  # the word of its sentence that each token belongs to, from 0

    def at(self, numbers: Int[Array, "B T"], visible: Bool[Array, "B T S"]) -> Float[Array, "B T D"]:
        """The mean state of each word's pieces."""
        pieces = (visible & (numbers[:, :, None] == self.numbers[:, None])).astype(self.states.dtype)
        return pieces @ self.states / jnp.maximum(pieces.sum(-1, keepdims=True), 1)


@dataclass(frozen=True)
class WordCounter:
    starts: tuple[int, ...]  # the tokens that begin a word: XX and EOS among them, and no bracket
    vocab_size: int

    def begins(self, tokens: Int[Array, "B T"]) -> Int[Array, "B T"]:
        return jnp.zeros(self.vocab_size, jnp.int32).at[jnp.array(self.starts)].set(1)[tokens]

    def before(self, sentences: Sentences) -> Int[Array, "B T"]:
        """How many words of its sentence begin before each token."""
        begins = self.begins(sentences.tokens)
        in_row = begins.cumsum(1) - begins
        return in_row - jnp.take_along_axis(in_row, jnp.arange(begins.shape[1]) - sentences.positions, axis=1)

    def words(self, source: Sentences, states: Float[Array, "B S D"]) -> Words:
        return Words(states, self.before(source) + self.begins(source.tokens) - 1)
