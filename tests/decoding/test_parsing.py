import dataclasses
import itertools
import json
import random

import jax
import numpy as np
import pytest
from toys import aiayn, toy_config

from aiayn import UserError, load
from aiayn.config.schema import DecodeConfig
from aiayn.data import trees
from aiayn.data.prepare import prepare
from aiayn.decoding.grammar import Grammar
from aiayn.decoding.translator import Request, Translator
from aiayn.experiment import run_experiment
from aiayn.runs.run import Run

SYMBOLS = ["EOS", " (A", " (B", " )A", " )B", " XX"]


def all_constituents(words, brackets):
    """Every bracketed constituent over so many words that has at most so many brackets."""

    def sequences(words, brackets):
        if not words:
            yield ()
            return
        firsts = [("XX",), *(x for n in range(1, words + 1) for x in all_constituents(n, brackets))]
        for first in firsts:
            used = (len(first) - first.count("XX")) // 2
            yield from (first + rest for rest in sequences(words - first.count("XX"), brackets - used))

    return {(f"({x}", *inner, f"){x}") for x in "AB" * bool(brackets) for inner in sequences(words, brackets - 1)}


@pytest.mark.parametrize(("words", "cap"), [(1, 4), (1, 9), (2, 9), (3, 10)])
def test_the_grammar_allows_exactly_the_trees_that_fit_and_has_no_dead_end(words, cap):
    grammar = Grammar(9, eos=0, opening=(1, 2), closing=(3, 4), word_starts=(5, 6), leaf=5)
    source = np.array([[6, 7, *[5] * (words - 1), 0, 5]])  # the first word is in two pieces
    live, ended = [()], set()
    for position in range(cap):
        tokens = np.array([[(*prefix, *[1] * (cap - position)) for prefix in live]])
        allowed = np.array(jax.jit(grammar.allowed)(tokens, *np.array([[position], [cap]]), source))[0]
        assert allowed.any(1).all()
        ended |= {
            tuple("".join(SYMBOLS[x] for x in prefix).split()) for prefix in itertools.compress(live, allowed[:, 0])
        }
        live = [(*live[beam], token) for beam, token in np.argwhere(allowed).tolist() if token]
        if not live:
            break
    assert not live and ended == all_constituents(words, (cap - words - 1) // 2)


@pytest.fixture(scope="module", params=[True, pytest.param(False, marks=pytest.mark.extras)])
def parser(request, tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("parser"), random.Random(0)

    def noun_phrase():
        return rng.choice(["(NP (PRP it))", "(NP (DT the) (NN cat))", "(NP (DT a) (JJ big) (NN dog))"])

    for split, count in {"train": 300, "dev": 8, "test": 8}.items():
        lines = [f"( (S {noun_phrase()}\n (VP (VBZ sees) {noun_phrase()}) (. .)) )\n" for _ in range(count)]
        (folder / f"{split}.ptb").write_text("".join(lines))
    changes = {
        "data.task": "parsing",
        "data.target": "ptb",
        "model.next_word": request.param,
        "decode.extra_length": 20,
    }
    steps = 300 if request.param else 1200  # without the next word, it must learn to count
    changes |= dict.fromkeys(("train.steps", "train.save_every", "train.log_every", "train.eval_every"), steps)
    run_experiment(toy_config(folder, changes), folder / "run")
    return folder / "run"


def test_a_parser_trains_scores_and_prints_trees_through_the_same_commands(parser):
    results = Run(parser).results["test"]
    assert results["f1"] > 95 and results["left_out"] == 0
    output = aiayn("translate", f"--workdir={parser}", stdin=b"it sees the cat .\n\n").stdout
    assert output == "(TOP (S (NP (XX it)) (VP (XX sees) (NP (XX the) (XX cat))) (XX .)))\n\n"
    again = aiayn("evaluate", f"--workdir={parser}", f"--reference={parser.parent / 'test.ptb'}", "--json")
    assert json.loads(again.stdout)["perplexity"] == pytest.approx(results["perplexity"])


@pytest.mark.parametrize("extra_length", [0, 100])
def test_even_random_weights_give_a_tree_over_exactly_the_words(parser, extra_length):
    model, rng = load(parser), np.random.default_rng(0)
    noise = {name: np.float32(rng.normal(size=x.shape)) for name, x in model.translator.weights.items()}
    translator = Translator(model.translator.architecture, noise, model.translator.task)
    lines = ["it", "f(x) is ) XX (NP ▁ 😀", "a big dog " * 9]
    found = trees.read_trees(translator.translate(lines, Request(DecodeConfig(extra_length=extra_length))), "")
    assert [tree.words for tree in found] == [trees.escaped(line).split() for line in lines]


def test_fine_tuning_on_labels_that_the_vocabulary_lacks_is_refused(parser, tmp_path):
    (tmp_path / "new.ptb").write_text("(S (EDITED (NN cat)))")
    with pytest.raises(UserError, match=r"lacks: \(EDITED \)EDITED"):
        prepare(dataclasses.replace(Run(parser).config.data, train=str(tmp_path / "new")), Run(parser).tokenizer)
