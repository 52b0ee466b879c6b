"""The search, on made-up models that are a table of logits for every prefix."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiayn.decoding import search
from aiayn.decoding.search import Search

EOS, CAP = 0, 5
seeds = st.integers(0, 10_000)


def table_for(seed, vocab=4):
    return np.float32(np.random.default_rng(seed).normal(0, 2, (4099, vocab)))


def state_after(state, token):
    return (state * 5 + token + 1) % 4099


def next_log_probabilities(table, prefix):
    row = table[functools.reduce(state_after, prefix, 0)].astype(float)
    return row - np.log(np.exp(row).sum())


@functools.partial(jax.jit, static_argnums=0)
def run(settings, table):
    def step(states, tokens, ancestry):
        parents = jnp.sum(states[:, None] * ancestry.sees * (ancestry.offsets() == -1), axis=-1)
        own = state_after(parents, tokens) * (ancestry.position[:, None] > 0)
        return table[own], states.at[0, ancestry.places].set(own)

    places = (CAP + 1) * settings.beam_size
    start = search.begin(settings, jnp.array([[EOS]]), jnp.array([CAP]), places)
    return search.run(settings, step, start, jnp.zeros((1, places), jnp.int32), idle=1)[0]


def finished(beams):
    pairs = zip(beams.finished[0].tolist(), beams.scores[0].tolist(), strict=True)
    return [
        (tuple(tokens[: tokens.index(EOS) + 1]), pytest.approx(score, abs=1e-4))
        for tokens, score in pairs
        if score > -np.inf
    ]


@pytest.mark.parametrize("alpha", [0.0, 0.6, 2.0])
@given(seeds)
def test_a_wide_beam_equals_enumeration(alpha, seed):
    table, scores = table_for(seed), {}
    for length in range(1, CAP):
        for text in itertools.product((1, 2, 3), repeat=length):
            output = (*text, EOS)
            total = sum(next_log_probabilities(table, output[:i])[token] for i, token in enumerate(output))
            scores[output] = total / ((5 + len(output)) / 6) ** alpha
    best = sorted(scores.items(), key=lambda item: -item[1])[:3]
    assert finished(run(Search(162, alpha, EOS, n_best=3), table)) == best


@given(seeds)
def test_a_beam_of_one_is_the_argmax_up_to_the_first_eos(seed):
    table, output = table_for(seed), ()
    while len(output) < CAP and EOS not in output:
        row = next_log_probabilities(table, output)
        output += (int(row.argmax() if output else 1 + row[1:].argmax()),)
    beams = run(Search(1, 0.6, EOS), table)
    assert (finished(beams)[0][0] if EOS in output else tuple(beams.live[0, 0, :CAP].tolist())) == output


@given(seeds)
def test_a_narrow_beam_over_many_blocks_equals_the_plain_algorithm(seed):
    table, size, banned = table_for(seed, vocab=700), 3, (1, 699)
    table[:, EOS] += 5
    live, ended = [((), 0.0)], []
    for length in range(1, CAP + 1):
        extensions = [
            ((*prefix, token), total + step)
            for prefix, total in live
            for token, step in enumerate(next_log_probabilities(table, prefix))
            if token not in banned and (prefix or token != EOS)
        ]
        best = sorted(extensions, key=lambda item: -item[1])[: 2 * size]
        live = [item for item in best if item[0][-1] != EOS][:size]
        ended += [(output, total / ((5 + length) / 6) ** 0.6) for output, total in best if output[-1] == EOS]
    assert finished(run(Search(size, 0.6, EOS, banned), table)) == sorted(ended, key=lambda item: -item[1])[:1]


def test_it_stops_as_soon_as_nothing_can_overtake():
    table = np.tile(np.float32([20, 0, 0, 0]), (4099, 1))
    assert run(Search(2, 0.6, EOS), table).position[0] == 2
