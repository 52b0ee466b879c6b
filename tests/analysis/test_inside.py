"""Looking inside a loaded model."""

import shutil

import numpy as np
import pytest
from flax import nnx
from toy_models import assert_close
from toys import aiayn as command

import aiayn
from aiayn.analysis import heads
from aiayn.analysis.alignment import align
from aiayn.runs import checkpoints
from aiayn.runs.checkpoints import Checkpoints

SOURCE, TARGET = "3 1 4 5", "d b e f"


@pytest.fixture(scope="module")
def model(trained):
    return aiayn.load(trained)


def test_maps_cover_the_models_own_translation(model):
    maps = model.attention(SOURCE)
    assert maps.target_tokens == ["▁d", "▁b", "▁e", "▁f", "</s>"] and maps.source_tokens[0] == "▁3"
    assert model.attention(SOURCE, "a b").cross.shape == (1, 2, 3, 5)
    for weights in (maps.encoder, maps.decoder, maps.cross):
        assert_close(weights.sum(-1), np.ones((1, 2, 5)))
    assert not np.triu(maps.decoder, 1).any() and np.triu(maps.encoder, 1).any()


def test_the_last_hidden_states_give_the_tokens_scores(model):
    states, (scored,) = model.hidden_states(SOURCE, "d a c"), model.score_tokens([SOURCE], ["d a c"])
    assert states.encoder.shape == (2, 5, 32) and not np.allclose(*states.decoder)
    assert [x.token for x in scored] == states.target_tokens
    (ids,) = model.tokenizer.encode(["d a c"])
    expected = nnx.log_softmax(model.transformer.logits(states.decoder[-1]))[np.arange(4), ids]
    assert [x.log_probability for x in scored] == pytest.approx(expected.tolist(), abs=1e-4)
    assert sum(x.log_probability for x in scored) == pytest.approx(model.score([SOURCE], ["d a c"])[0])


def test_a_head_is_equation_1(model):
    head = model.head(("cross", 0, 1), SOURCE, "d b")
    assert_close(head.weights, np.asarray(nnx.softmax(head.query @ head.key.T / 4)))
    assert_close(head.weights, model.attention(SOURCE, "d b").cross[0, 1])
    assert_close(head.output, head.weights @ head.value)


def test_a_copying_model_aligns_along_the_diagonal(model):
    assert [link[:4] for link in model.align(SOURCE)] == [
        (0, 0, "3", "d"),
        (1, 1, "1", "b"),
        (2, 2, "4", "e"),
        (3, 3, "5", "f"),
    ]
    assert model.align(" ") == []


def test_alignment_gathers_pieces_and_passes_over_the_prefix_and_eos(model):
    source, target = "3 é", "é d"  # é is spelt as a space and two bytes
    weights = np.zeros((5, 6))
    weights[:, [0, -1]] = 9
    weights[0, 1], weights[1, 2], weights[2, 4], weights[3, 1] = 3, 2, 2, 1
    assert align(weights, model.tokenizer, "7 ", source, target) == [(1, 0, "é", "é", 4 / 7), (0, 1, "3", "d", 1)]


def test_a_head_that_is_off_is_one_whose_values_are_zero(model, trained):
    other, name = aiayn.load(trained), "decoder.0.cross_attention.value"
    for part in ("kernel", "bias"):
        other.translator.weights[f"{name}.{part}"] *= np.arange(32) < 16
    before, off = model.score([SOURCE], [TARGET]), model.without_heads([("cross", 0, 1)])
    assert off.score([SOURCE], [TARGET]) == pytest.approx(other.score([SOURCE], [TARGET]))
    assert model.score([SOURCE], [TARGET]) == before != off.score([SOURCE], [TARGET])
    costs = model.head_costs([SOURCE], [TARGET])
    assert costs["cross"][0, 1] == pytest.approx((before[0] - off.score([SOURCE], [TARGET])[0]) / 5, abs=1e-5)
    assert heads.ranked(costs)[0][1] == max(table.max() for table in costs.values())


def test_without_cross_attention_the_source_does_not_matter(trained):
    flags = "translate", f"--workdir={trained}", "--beam_size=1"
    first, second = command(*flags, "--heads_off=cross.0.0,cross.0.1", stdin=b"3 1 4\n9 2 6\n").stdout.splitlines()
    assert first == second
    assert "kind.layer.head" in command(*flags, "--heads_off=cross", status=1).stderr


@pytest.mark.parametrize("names", [[("cross", 1, 0)], [("cross", 0, -1)], [("self", 0, 0)], ("cross", 0, 0)])
def test_a_head_that_does_not_exist_is_refused(model, names):
    with pytest.raises(aiayn.UserError, match="head"):
        model.without_heads(names)


def test_the_command_writes_the_viewer_and_refuses_a_long_input(model, trained, tmp_path):
    flags = "attention", f"--workdir={trained}", f"--output={tmp_path}/view.html"
    assert TARGET in command(*flags, f"--text={SOURCE}").stdout
    assert "too long to draw" in command(*flags, f"--text={'1 ' * 600}", status=1).stderr
    assert (tmp_path / "view.html").read_text() == model.attention(SOURCE).to_html()


def test_the_summary_keeps_a_runs_name_as_text_and_its_scores_to_its_own_weights(trained, tmp_path):
    copied = shutil.copytree(trained, tmp_path / "<b>run")
    summary, model = aiayn.load(copied)._repr_html_(), aiayn.load(copied, step=400)
    assert "&lt;b&gt;run" in summary and "<b>" not in summary and "step 400 of 400" in summary and "bleu" in summary
    assert "bleu" not in model._repr_html_() and model.curves["dev_bleu"].steps == [200, 400]


def test_weights_read_in_shares_are_whole_and_a_missing_one_is_noticed(model, trained, tmp_path, monkeypatch):
    whole = aiayn.load(trained, average=2).translator.weights
    monkeypatch.setattr(checkpoints, "SHARE_BYTES", 30_000)
    assert_close(aiayn.load(trained, average=2).translator.weights, whole, atol=0, rtol=0)
    config = shutil.copytree(trained, tmp_path / "run") / "config.json"
    config.write_text(config.read_text().replace('"num_layers": 1', '"num_layers": 2'))
    with pytest.raises(aiayn.UserError, match="damaged"):
        aiayn.load(config.parent)


def test_a_checkpoint_that_training_prunes_under_a_reader_gives_way_to_another(trained, tmp_path, monkeypatch):
    copied, load = shutil.copytree(trained, tmp_path / "run"), Checkpoints.mean

    def racing(self, *arguments, **options):
        shutil.rmtree(copied / "checkpoints/average", ignore_errors=True)
        return load(self, *arguments, **options)

    monkeypatch.setattr(Checkpoints, "mean", racing)
    assert aiayn.load(copied).steps == [400]
