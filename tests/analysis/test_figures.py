import io
import json
import sys
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from toy_maps import HOSTILE, toy_maps

from aiayn.analysis import figures
from aiayn.config import files
from aiayn.errors import UserError
from aiayn.model.embedding import sinusoids

MAPS = toy_maps()


def drawn_texts(figure):
    """What a reader sees. Mathtext would come apart into glyphs."""
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
    return [text.text for text in ElementTree.fromstring(svg.getvalue()).iterfind(".//{*}text")]


def write_run(folder, *records):
    folder.mkdir()
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


@pytest.mark.parametrize("word", [3, "t3", "▁t3"])
def test_a_words_lines_reach_its_keys_as_strongly_as_it_attends(word):
    maps = toy_maps()
    maps.cross[2, 1, 3] = [0, 0.25, 0, 0, 0, 0, 0.75]
    [lines] = figures.attention_lines(maps, "cross", 2, heads=[1], word=word).axes[0].collections
    assert [list(segment[:, 0]) for segment in lines.get_segments()] == [[3, 1], [3, 6]]
    assert list(lines.get_colors()[:, 3]) == [0.25, 0.75]


def test_each_of_many_heads_has_a_colour_of_its_own():
    collections = figures.attention_lines(toy_maps(heads=32), "encoder", 0).axes[0].collections
    assert len({tuple(lines.get_colors()[0, :3]) for lines in collections}) == 32


@pytest.mark.parametrize(("head", "shown"), [(None, [0, 1, 2, 3]), (2, [2])])
def test_heat_maps_hold_the_weights(head, shown):
    images = [image.get_array() for axes in figures.heat_map(MAPS, "cross", 1, head).axes for image in axes.images]
    np.testing.assert_array_equal(images, MAPS.cross[1, shown])


@pytest.mark.parametrize("draw", [figures.attention_lines, figures.heat_map])
def test_tokens_stay_text(draw):
    texts = drawn_texts(draw(toy_maps(HOSTILE, HOSTILE), "cross", 0, 0))
    assert [texts.count(token) for token in HOSTILE] == [2] * len(HOSTILE)


def test_head_importance_shares_one_scale_about_zero():
    costs = {"encoder": np.array([[0.1, -0.5]]), "decoder": np.zeros((0, 2)), "cross": np.array([[0.2, np.nan]] * 3)}
    images = [image for axes in figures.head_importance(costs).axes for image in axes.images]
    assert [(image.get_array().shape, image.get_clim()) for image in images] == [
        ((1, 2), (-0.5, 0.5)),
        ((3, 2), (-0.5, 0.5)),
    ]


@pytest.mark.parametrize("d_model", [2, 64])
def test_positional_encodings_are_the_models(d_model):
    halves = [axes.images[0].get_array().T for axes in figures.positional_encodings(10, d_model).axes[:2]]
    np.testing.assert_array_equal(np.stack(halves, -1).reshape(10, d_model), sinusoids(10, d_model))


def test_the_schedule_is_equation_3():
    [line] = figures.schedule(files.load("base_ende")).axes[0].lines
    steps, rates = line.get_xydata().T
    assert (steps[0], steps[rates.argmax()], steps[-1]) == (1, 4000, 100_000)
    np.testing.assert_allclose(rates, 512**-0.5 * np.minimum(steps**-0.5, steps * 4000**-1.5), rtol=1e-5)


def test_curves_hold_their_metric_under_any_name(tmp_path):
    first = write_run(tmp_path / "a", {"step": 1, "loss": 3}, {"step": 1, "dev_bleu": 0.0}, {"step": 2, "loss": None})
    second = write_run(tmp_path / "b", {"step": 5, "loss": 2}, {"step": 6, "loss": 1})
    figure = figures.training_curves({"_first": first, "$x$": second})
    assert [line.get_xydata().tolist() for line in figure.axes[0].lines] == [[[1, 3]], [[5, 2], [6, 1]]]
    assert {"_first", "$x$"} <= set(drawn_texts(figure))
    assert figures.training_curves(first, "dev_bleu").axes[0].lines[0].get_xydata().tolist() == [[1, 0]]
    with pytest.raises(UserError, match=r"b has logged no dev_bleu; choose from loss$"):
        figures.training_curves([first, second], "dev_bleu")


def test_a_figure_shows_in_a_notebook_without_pyplot(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)  # so that importing it fails
    assert figures.heat_map(MAPS, "decoder", 0, 0)._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("draw", "arguments", "message"),
    [
        (figures.heat_map, (MAPS, "self", 0), "choose from encoder, decoder, cross"),
        (figures.heat_map, (MAPS, "encoder", 2), "no encoder layer 2; choose from 0 to 1"),
        (figures.heat_map, (toy_maps(layers=(0, 1)), "encoder", 0), "has none"),
        (figures.heat_map, (MAPS, "cross", 0, 1.5), "no head 1.5"),
        (figures.heat_map, (toy_maps(513, 2, (0, 1), 1), "cross", 0), "too long to draw"),
        (figures.attention_lines, (MAPS, "cross", 0, [0, -1]), "no head -1"),
        (figures.attention_lines, (MAPS, "cross", 0, []), "at least one head"),
        (figures.attention_lines, (MAPS, "cross", 0, None, 5), "no word 5"),
        (figures.attention_lines, (MAPS, "cross", 0, None, "s1"), "no token 's1'"),
        (figures.attention_lines, (toy_maps(["▁a", "b", "▁a"]), "encoder", 0, None, "a"), r"indices, \[0, 2\]"),
        (figures.head_importance, ({"cross": np.ones(3)},), r"\[layer, head\]"),
        (figures.positional_encodings, (10, 7), "even"),
        (figures.schedule, ("base_ende",), "one or more configs"),
        (figures.training_curves, ([],), "one or more runs"),
    ],
)
def test_a_bad_argument_is_refused(draw, arguments, message):
    with pytest.raises(UserError, match=message):
        draw(*arguments)
