import shutil

import jax
import numpy as np
import pytest
from toy_models import EOS, VARIANTS, sentences, toy_model

import aiayn
from aiayn.config.schema import DecodeConfig
from aiayn.decoding import shapes, slots
from aiayn.decoding.search import Search, length_penalty
from aiayn.decoding.translator import Request, Translator
from aiayn.model.ensemble import Architectures


def search(model, sources, caps, settings, devices=1):
    architecture, weights = model
    replicas = [jax.device_put(weights, device) for device in jax.devices()[:devices]]
    jobs = [slots.Job(number, *job) for number, job in enumerate(zip(sources, caps, strict=True))]
    found = slots.search_all(architecture, lambda count: replicas[:count], settings, jobs, lambda _: None, room=1.75)
    return [found[number] for number in range(len(jobs))]


def texts(found):
    return [[hypothesis.tokens for hypothesis in hypotheses] for hypotheses in found]


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_searchs_scores_equal_one_pass_over_its_output(variant):
    sources = sentences([4, 9, 2])
    found = search(toy_model(variant), sources, [10] * 3, Search(12, 0.6, EOS, n_best=2))
    pairs = [(source, best) for source, hypotheses in zip(sources, found, strict=True) for best in hypotheses]
    outputs = [np.array([*best.tokens, EOS][:10]) for _, best in pairs]
    scored = Translator(*toy_model(variant), None).log_probabilities([source for source, _ in pairs], outputs)
    expected = [tokens.sum() / length_penalty(len(tokens), 0.6) for tokens in scored]
    assert [best.score for _, best in pairs] == pytest.approx(expected, abs=1e-4)


def test_a_sentence_is_translated_alike_alone_in_reused_slots_and_on_two_devices():
    sources = sentences([2 + number % 20 for number in range(150)])
    caps, settings = [len(source) + 3 for source in sources], Search(4, 0.6, EOS)
    together = texts(search(toy_model(), sources, caps, settings))
    assert texts(search(toy_model(), sources, caps, settings, devices=2)) == together
    for number in range(0, 150, 13):
        assert texts(search(toy_model(), [sources[number]], [caps[number]], settings)) == [together[number]]
    assert len({str(output) for output in together}) > 10


@pytest.mark.parametrize("variant", ["like_t5", "next_word", "ssm", "window"])
def test_slots_that_grow_shrink_and_evict_change_no_score(monkeypatch, variant):
    sources, caps = sentences([40, *[5] * 30]), [9, *[4, 7, 100, 9, 90, 3] * 5]
    monkeypatch.setitem(shapes.BEAMS, "cpu", 16)
    found = [best for (best,) in search(toy_model(variant), sources, caps, Search(2, 0.0, EOS, banned=(EOS,)))]
    scored = Translator(*toy_model(variant), None).log_probabilities(sources, [np.array(x.tokens) for x in found])
    assert [len(best.tokens) for best in found] == caps
    assert [best.score for best in found] == pytest.approx([tokens.sum() for tokens in scored], abs=1e-3)


def test_a_model_that_never_ends_gives_distinct_texts_up_to_the_cap():
    caps = [7, 60, 112, 113]  # the first bucket has 112 places
    found = texts(search(toy_model(), sentences([5] * 4), caps, Search(4, 0.6, EOS, banned=(EOS,), n_best=4)))
    assert [[len(tokens) for tokens in outputs] for outputs in found] == [[cap] * 4 for cap in caps]
    assert all(len(set(map(tuple, outputs))) == 4 for outputs in found)


def test_lengths_1_to_100_take_few_compilations_and_none_the_second_time(trained):
    model, lines = aiayn.load(trained), [" ".join("7" * length) for length in range(1, 101)]
    before = slots._run._cache_size()
    first = model.translate(lines, beam_size=2)
    compiled = slots._run._cache_size()
    assert model.translate(lines, beam_size=2) == first
    assert 0 < compiled - before <= 6 and slots._run._cache_size() == compiled


def test_a_model_that_writes_newlines_still_gives_one_line(trained):
    tokenizer = aiayn.load(trained).tokenizer
    newline, letter = tokenizer.pieces(range(tokenizer.size)).index("<0x0A>"), tokenizer.encode(["a"])[0][0]
    assert tokenizer.decode([letter, newline, letter, newline]) == "a a"


def test_weights_that_are_not_finite_are_reported(trained):
    good = aiayn.load(trained).translator
    bad = Translator(good.architecture, {name: x * np.nan for name, x in good.weights.items()}, good.task)
    with pytest.raises(aiayn.UserError, match="not finite"):
        bad.translate(["1 2"], Request(DecodeConfig()))


def test_numpys_numbers_are_numbers_and_stray_bytes_are_refused(trained):
    model = aiayn.load(trained)
    assert model.request(np.int64(2), np.float32(0.5)) == model.request(2, 0.5)
    with pytest.raises(aiayn.UserError, match="line 2: not UTF-8"):
        model.translate(["1", "caf\udce9"])


def test_an_n_best_list_is_distinct_ranked_and_led_by_the_translation(trained):
    model = aiayn.load(trained)
    found, blank = model.n_best(["3 1 4", ""], 3)
    assert [found[0].text] == model.translate(["3 1 4"]) and len({x.text for x in found}) == 3 and blank == [("", 0)]
    assert found[0].score == pytest.approx(
        model.score(["3 1 4"], [found[0].text])[0] / length_penalty(4, 0.6), abs=1e-4
    )
    assert found[0].score > found[1].score >= found[2].score
    with pytest.raises(aiayn.UserError, match="n_best is 3"):
        model.n_best(["1"], 3, beam_size=2)


def test_an_ensemble_takes_the_mean_of_its_members_probabilities():
    members = [toy_model("paper"), toy_model("like_t5")]
    together = Architectures(tuple(x for x, _ in members)), Architectures.joined([x for _, x in members])
    sources = sentences([4, 9])
    found = [best for (best,) in search(together, sources, [10] * 2, Search(3, 0.0, EOS))]
    outputs = [np.array([*best.tokens, EOS][:10]) for best in found]
    apart = [Translator(*model, None).log_probabilities(sources, outputs) for model in members]
    expected = [np.log(np.mean(np.exp(pair), axis=0)).sum() for pair in zip(*apart, strict=True)]
    assert [best.score for best in found] == pytest.approx(expected, abs=1e-4)
    scored = Translator(*together, None).log_probabilities(sources, outputs)
    assert [tokens.sum() for tokens in scored] == pytest.approx(expected, abs=1e-4)


def test_runs_make_an_ensemble_only_if_they_speak_alike(trained, tmp_path):
    other = shutil.copytree(trained, tmp_path / "other")
    assert aiayn.load([trained, other]).translate(["3 1 4"]) == ["d b e"]
    (other / "config.json").write_text((other / "config.json").read_text().replace('"num"', '"xyz"'))
    with pytest.raises(aiayn.UserError, match="differ in vocabulary, direction"):
        aiayn.load([trained, other])


def test_fast_decoding_is_close_to_exact_and_not_the_same(trained):
    model, lines = aiayn.load(trained), ["3 1 4", "9 2 6 5"]
    exact, fast = (model.translator.decode(lines, model.request(fast=fast)) for fast in (False, True))
    assert model.translate(lines, fast=True) == [best.text for (best,) in exact]
    assert 0 < max(abs(a.score - b.score) for (a,), (b,) in zip(exact, fast, strict=True)) < 0.05
