"""The attention weights of one sentence pair, from every layer and head."""

import html
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from aiayn.analysis import viewer
from aiayn.errors import UserError

KINDS = {"encoder": "Encoder self-attention", "decoder": "Decoder self-attention", "cross": "Cross-attention"}
START = "<s>"


@dataclass(frozen=True, repr=False, eq=False)
class AttentionMaps:
    """Query t of `decoder` and `cross` is the position that writes `target_tokens[t]`.

    Key t of `decoder` is what that position reads: the start symbol, then the target less its last token.
    """

    encoder: Float[np.ndarray, "layer head source source"]
    decoder: Float[np.ndarray, "layer head target target"]
    cross: Float[np.ndarray, "layer head target source"]
    source_tokens: list[str]
    target_tokens: list[str]

    def labelled(self, kind: str) -> tuple[Float[np.ndarray, "layer head query key"], list[str], list[str]]:
        """The weights of `encoder`, `decoder` or `cross`, the labels of their queries, and those of their keys."""
        source, target = self.source_tokens, self.target_tokens
        if kind == "encoder":
            return self.encoder, source, source
        if kind == "decoder":
            return self.decoder, target, [START, *target[:-1]]
        if kind == "cross":
            return self.cross, target, source
        raise UserError(f"there is no attention of the kind {kind!r}; choose from {', '.join(KINDS)}")

    def to_html(self) -> str:
        """An interactive viewer that needs nothing else, to save as a file or to put in a page."""
        return viewer.render({title: self.labelled(kind) for kind, title in KINDS.items()})

    def _repr_html_(self) -> str:
        try:
            return self.to_html()
        except UserError as error:
            return f"<p>{html.escape(f'{self!r}: {error}')}</p>"

    def __repr__(self) -> str:
        shapes = ", ".join(f"{kind}={list(self.labelled(kind)[0].shape)}" for kind in KINDS)
        return f"AttentionMaps({shapes})"
