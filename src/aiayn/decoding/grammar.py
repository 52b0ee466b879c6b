"""Which symbols may come next, if the output is to be one well-formed tree over exactly the input's words."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from aiayn.data import trees
from aiayn.data.tokenizer import Tokenizer

SHORTEST_TREE = 3  # tokens beside its leaves: one bracket's two ends, and EOS


@dataclass(frozen=True)
class Grammar:
    size: int
    eos: int
    opening: tuple[int, ...]
    closing: tuple[int, ...]  # of each of `opening`
    word_starts: tuple[int, ...]
    leaf: int

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Grammar":
        """Sentences hold no round bracket, so a piece that starts with one is a symbol."""
        pieces = tokenizer.pieces(range(tokenizer.size))
        ids = {piece[1:]: token for token, piece in enumerate(pieces) if piece.startswith("▁")}
        labels = [symbol[1:] for symbol in ids if symbol.startswith("(")]
        opening, closing = (tuple(ids[end + label] for label in labels) for end in "()")
        return cls(tokenizer.size, tokenizer.eos, opening, closing, tokenizer.word_starts, ids[trees.ANY_TAG])

    def _among(self, *ids: int) -> Bool[Array, "W"]:
        return jnp.asarray(np.isin(np.arange(self.size), ids))

    def allowed(
        self, tokens: Int[Array, "B K L"], position: Int[Array, "B"], cap: Int[Array, "B"], source: Int[Array, "B S"]
    ) -> Bool[Array, "B K W"]:
        """It reads its state off the tokens so far, so reordering beams needs no care."""
        places, position, cap = jnp.arange(tokens.shape[-1]), position[:, None], cap[:, None]
        is_opening, is_closing = self._among(*self.opening), self._among(*self.closing)
        opened, closed = (kind[tokens] & (places < position[..., None]) for kind in (is_opening, is_closing))
        depths = jnp.cumsum(opened.astype(jnp.int32) - closed, axis=-1)
        depth = depths[..., -1]
        innermost = jnp.max(places * (opened & (depths == depth[..., None])), axis=-1)
        closers = jnp.zeros(self.size, jnp.int32).at[np.array(self.opening)].set(np.array(self.closing))
        closer = closers[jnp.take_along_axis(tokens, innermost[..., None], axis=-1)]
        words = jnp.sum(self._among(*self.word_starts)[source] & (jnp.cumsum(source == self.eos, axis=1) == 0), axis=1)
        left = words[:, None] - (position - jnp.sum(opened | closed, axis=-1))
        leaf = jnp.where(left > 0, self.leaf, self.eos)
        # There must stay room for the leaves that are left, for closing every bracket, and for EOS.
        may_open = (left > 0) & (position + left + depth + SHORTEST_TREE <= cap)
        may_close = (depth > 0) & (innermost < position - 1) & ((depth > 1) | (left == 0))
        may_go_on = (depth > 0) == (left > 0)
        vocabulary = jnp.arange(self.size)
        return (
            (is_opening & may_open[..., None])
            | ((vocabulary == closer) & may_close[..., None])
            | ((vocabulary == leaf[..., None]) & may_go_on[..., None])
        )
