"""A whole run in about a minute, with no download: English to German from a small generated grammar.

    aiayn train --config=quickstart

The data is synthetic. The score shows that the machinery works, and says nothing about real text.
"""

from aiayn.config.files import ConfigDict, read


def get_config() -> ConfigDict:
    config = read("tiny")
    config.model.update(num_layers=2, d_model=64, d_ff=128, d_k=16, d_v=16, dropout=0.0)
    config.data.update(train="synthetic:train", dev="synthetic:dev", test="synthetic:test", vocab_size=1000)
    config.train.update(steps=600, tokens_per_step=1024, learning_rate=0.01, warmup_steps=50, eval_every=200)
    return config
