"""A treebank as parallel text, so that parsing takes the same path as translation.

A corpus is one or more names with commas between. Each is a file, a folder or a pattern such as `wsj/0[2-9]`, or else
the prefix of `<prefix>.<data.target>`.
"""

import contextlib
import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from aiayn.config.schema import DataConfig
from aiayn.data import text, trees
from aiayn.data.cache import fingerprint, made_once
from aiayn.data.tokenizer import Tokenizer
from aiayn.errors import UserError

CACHE_VERSION = 1
NAMES = ("words", "symbols", "trees")


def find(corpus: str, ending: str) -> list[Path]:
    """Each file once, in the order named."""
    found: list[Path] = []
    for name in map(os.path.expanduser, corpus.split(",")):
        exact = [path for path in (f"{name}.{ending}", f"{name}.{ending}.gz", name) if os.path.exists(path)]
        files = list(_files_in(map(Path, exact[:1] or sorted(glob.glob(name)))))
        if not files:
            raise UserError(f"found no treebank at {name}, {name}.{ending} or its .gz")
        found += files
    return list(dict.fromkeys(found))


def _files_in(paths: Iterable[Path]) -> Iterator[Path]:
    for path in paths:
        yield from _files_in(sorted(path.glob("[!.]*"))) if path.is_dir() else [path]


def read(files: Sequence[Path]) -> Iterator[trees.Tree]:
    """With no traces and no function tags. A tree of nothing but traces has no sentence, and is passed over."""
    for file in files:
        for tree in trees.read_trees(trees.lines_of(file), file):
            if tree and (tree := tree.without([trees.TRACE])).words:
                yield tree.plain()


def locate(corpus: str, config: DataConfig) -> list[Path]:
    """Aligned files of sentences, of linearised trees, and of bracketed ones."""
    files = find(corpus, config.target)

    def write(folder: Path) -> None:
        with contextlib.ExitStack() as stack:
            outputs = [stack.enter_context((folder / name).open("wb")) for name in NAMES]
            for tree in read(files):
                lines = " ".join(tree.words), trees.linearise(tree), trees.bracketed(tree)
                for output, line in zip(outputs, lines, strict=True):
                    output.write(f"{line}\n".encode())
            if not outputs[0].tell():
                raise UserError(f"{corpus} holds no tree")

    key = fingerprint(CACHE_VERSION, list(map(text.digest, files)))
    folder = made_once(config.cache / "treebanks" / key, write)
    return [folder / name for name in NAMES]


def symbols_in(linearised: Path) -> list[str]:
    """What the vocabulary must hold whole."""
    labels = {label.decode() for line in text.raw_lines(linearised) for label in re.findall(rb"\((\S+)", line)}
    return [trees.ANY_TAG, *(end + label for label in sorted(labels) for end in "()")]


def require_symbols(linearised: Path, tokenizer: Tokenizer) -> None:
    pieces = set(tokenizer.pieces(range(tokenizer.size)))
    if missing := [symbol for symbol in symbols_in(linearised) if f"▁{symbol}" not in pieces]:
        raise UserError(f"the treebank has symbols that the run's vocabulary lacks: {' '.join(missing[:10])}")
