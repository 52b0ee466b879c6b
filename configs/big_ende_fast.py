"""The big model with `base_ende_fast`'s recipe. It is not the paper's.

    aiayn train --config=big_ende_fast

Not yet run to the end. The rate and the number of steps are untuned, and nothing is known of its score on WMT14.
"""

from aiayn.config.files import ConfigDict, read


def get_config() -> ConfigDict:
    config, big = read("base_ende_fast"), read("big_ende").model
    config.model.update(d_model=big.d_model, d_ff=big.d_ff, num_heads=big.num_heads, dropout=big.dropout)
    config.train.update(steps=100_000, learning_rate=0.0015)
    return config
