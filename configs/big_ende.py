"""The paper's big model on WMT14 English-German: 28.4 BLEU in the paper, after 3.5 days on 8 P100s.

    aiayn train --config=big_ende

Not yet run on the full corpus.
"""

from aiayn.config.files import ConfigDict, read


def get_config() -> ConfigDict:
    config = read("base_ende")
    config.model.update(d_model=1024, d_ff=4096, num_heads=16, dropout=0.3)
    # The paper averages its last 20 checkpoints; 600 of its steps took ten minutes.
    config.train.update(steps=300_000, save_every=600, average=20)
    return config
