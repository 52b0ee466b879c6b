"""Labelled bracket F1, by the rules of EVALB (Sekine and Collins)."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aiayn.data import text
from aiayn.data.trees import ANY_TAG, TRACE, Tree, read_trees
from aiayn.errors import UserError

_NO_EFFECT_ON_TOTALS = ("DEBUG", "MAX_ERROR", "CUTOFF_LEN", "DELETE_LABEL_FOR_LENGTH")


@dataclass(frozen=True)
class Rules:
    name: str
    deleted: frozenset[str]  # labels of brackets, and tags of words
    same_labels: Mapping[str, str] = field(default_factory=dict)
    same_words: Mapping[str, str] = field(default_factory=dict)
    labelled: bool = True

    def scored(self, tree: Tree) -> tuple[list[str], collections.Counter[tuple[str, int, int]]]:
        words, _, brackets = tree.without(self.deleted).plain()
        return [self.same_words.get(word, word) for word in words], collections.Counter(
            (self.same_labels.get(label, label) if self.labelled else "", start, end)
            for label, start, end in brackets
            if label not in self.deleted
        )


COLLINS = Rules("COLLINS", frozenset(["TOP", TRACE, ",", ":", "``", "''", "."]), {"PRT": "ADVP"})


def read_rules(path: Path) -> Rules:
    """One of EVALB's .prm files."""
    deleted, same, labelled = set(), {"EQ_LABEL": dict[str, str](), "EQ_WORD": dict[str, str]()}, True
    for number, line in enumerate(text.read_lines(path), 1):
        match line.split():
            case ["DELETE_LABEL", label]:
                deleted.add(label)
            case ["EQ_LABEL" | "EQ_WORD" as kind, one, other]:
                one, other = (same[kind].setdefault(x, x) for x in (one, other))
                same[kind] = {key: one if value == other else value for key, value in same[kind].items()}
            case ["LABELED", "0" | "1" as value]:
                labelled = value == "1"
            case [key, *_] if not key.startswith("#") and key not in _NO_EFFECT_ON_TOTALS:
                raise UserError(f"{path}, line {number}: {line!r} is not a rule of EVALB's that we know")
    return Rules(path.name, frozenset(deleted), same["EQ_LABEL"], same["EQ_WORD"], labelled)


def score_trees(
    hypotheses: Sequence[str], references: Sequence[str], rules: Rules = COLLINS, names: Sequence[object] = ("", "")
) -> dict[str, Any]:
    """Takes the lines of two files, which have these `names`.

    As in EVALB, a sentence whose hypothesis is blank or has other words is left out, which flatters a parser.
    """
    gold = list(filter(None, read_trees(references, names[1])))
    found = list(read_trees(hypotheses, names[0]))
    parsed = list(filter(None, found))
    if not gold or len(gold) not in (len(parsed), len(found)):
        raise UserError(f"{names[0]} has {len(parsed):,} trees but {names[1]} has {len(gold):,}")
    totals = collections.Counter[str]()
    for hypothesis, reference in zip(parsed if len(parsed) == len(gold) else found, gold, strict=True):
        words, wanted = rules.scored(reference)
        own_words, given = rules.scored(_tagged(hypothesis, reference)) if hypothesis else (None, wanted)
        if own_words != words:
            totals["left_out"] += 1
        else:
            totals.update(matched=(given & wanted).total(), given=given.total(), wanted=wanted.total())
    return {
        "f1": 200 * totals["matched"] / max(totals["given"] + totals["wanted"], 1),
        "recall": 100 * totals["matched"] / max(totals["wanted"], 1),
        "precision": 100 * totals["matched"] / max(totals["given"], 1),
        "signature": f"evalb|rules:{rules.name}",
        "lines": len(gold),
        "left_out": totals["left_out"],
    }


def _tagged(hypothesis: Tree, reference: Tree) -> Tree:
    """A tree loses its punctuation by its tags, so one that has none takes the reference's."""
    tags = reference.without([TRACE]).tags
    return hypothesis._replace(tags=tags) if hypothesis.tags == [ANY_TAG] * len(tags) else hypothesis
