"""Packs attention weights, viewer.js and viewer.css into one piece of HTML."""

import base64
import colorsys
import hashlib
import html
import json
import math
from collections.abc import Mapping
from importlib import resources

import numpy as np

from aiayn.errors import UserError

MAX_TOKENS = 512
MAX_WEIGHTS = 12_000_000  # 16 MB of HTML, which a notebook saves with each viewer

_COLOURS = ("#2f7ed8", "#ee7f1b", "#2ca05a", "#e0443e", "#9467d6", "#a8754f", "#e267b8", "#14a9b8")


def head_colour(head: int) -> str:
    """Legible on white and on black. Past the first few, hues step by the golden angle, so that neighbours differ."""
    if head < len(_COLOURS):
        return _COLOURS[head]
    channels = colorsys.hls_to_rgb(head * 0.382 % 1, (0.42, 0.54)[head % 2], 0.6)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def render(kinds: Mapping[str, tuple[np.ndarray, list[str], list[str]]]) -> str:
    """`kinds` gives each title its weights [layer, head, query, key], query labels and key labels."""
    kinds = {title: kind for title, kind in kinds.items() if kind[0].size}
    shapes = [weights.shape for weights, _, _ in kinds.values()]
    if not shapes:
        raise UserError("there is no attention to draw")
    check_size(sum(x[0] * x[1] for x in shapes), max(max(x[2:]) for x in shapes), sum(map(math.prod, shapes)))
    data = [
        {
            "title": title,
            "layers": len(weights),
            "colours": [head_colour(head) for head in range(weights.shape[1])],
            "query": queries,
            "key": keys,
            "roots": _encode(weights),
        }
        for title, (weights, queries, keys) in kinds.items()
    ]
    script, style, template = (
        (resources.files("aiayn.analysis") / f"viewer.{suffix}").read_text("utf-8") for suffix in ("js", "css", "html")
    )
    inside = json.dumps(f"<style>{style}</style>{template}").replace("<", r"\u003c")
    # A page can define a tag only once, and a notebook may hold the output of several versions.
    tag = "aiayn-attention-" + hashlib.sha256((script + inside).encode()).hexdigest()[:8]
    # Tokens travel as ASCII in an attribute, where neither the parser, MathJax nor a wrong charset can change them.
    return (
        f'<!doctype html><meta charset="utf-8">\n<{tag} data-kinds="{html.escape(json.dumps(data))}">\n'
        "The attention viewer needs JavaScript. In a notebook, trust the notebook or run the cell again.\n"
        f"<style>:root:not(:has(body > :not({tag}, meta))) {{ color-scheme: light dark }}</style>\n"
        f'<script>(() => {{\n{script}\ndefine("{tag}", {inside});\n}})();</script>\n</{tag}>\n'
    )


def check_size(heads: int, tokens: int, weights: int) -> None:
    if tokens > MAX_TOKENS or weights > MAX_WEIGHTS:
        fits = min(MAX_TOKENS, int((MAX_WEIGHTS / heads) ** 0.5))
        raise UserError(f"{tokens} tokens are too long to draw: with {heads} heads, the viewer takes {fits} a side")


def _encode(weights: np.ndarray) -> str:
    """A byte for each weight's square root, which keeps small weights apart and errs by 0.004 at most."""
    roots = np.sqrt(np.nan_to_num(weights).clip(0, 1))
    return base64.b64encode(np.rint(255 * roots).astype(np.uint8).tobytes()).decode()
