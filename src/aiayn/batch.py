"""The arrays that data hands to the model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Sentences(NamedTuple):
    """Rows of sentences, each ending in EOS. Several may share a row. All three arrays are [row, place]."""

    tokens: Any
    segments: Any  # which sentence of its row a token belongs to, from 1; 0 is padding
    positions: Any  # a token's place within its own sentence, from 0


class Batch(NamedTuple):
    source: Sentences
    target: Sentences


def in_rows(rows: Sequence[Sequence[np.ndarray]], count: int, length: int) -> Sentences:
    """Each of `rows` is the sentences that share it. Empty rows make up the `count`."""
    tokens, segments, positions = np.zeros((3, count, length), np.int32)
    for row, sentences in enumerate(rows):
        end = 0
        for number, sentence in enumerate(sentences, 1):
            own = row, slice(end, end := end + len(sentence))
            tokens[own], segments[own], positions[own] = sentence, number, np.arange(len(sentence))
    return Sentences(tokens, segments, positions)


def one_to_a_row(sentences: Sequence[np.ndarray], rows: int, length: int) -> Sentences:
    return in_rows([[sentence] for sentence in sentences], rows, length)
