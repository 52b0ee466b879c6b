"""`tiny`'s model on Multi30k English-German (Elliott et al., 2016), which it downloads: 29,000 image captions, 1.3 MB.

    aiayn train --config=multi30k_ende

It trains eight times as long as `tiny`, and so needs more dropout. On two cores that is under an hour, for 39.8
cased sacreBLEU on test2016; see docs/performance.md.
"""

from aiayn.config.files import ConfigDict, read


def get_config() -> ConfigDict:
    config = read("tiny")
    config.model.dropout = 0.3
    config.data.update(train="multi30k:train", dev="multi30k:val", test="multi30k:test_2016_flickr", vocab_size=6000)
    config.train.update(steps=6000, tokens_per_step=4096, weight_decay=0.1, eval_every=1000, save_every=200, average=5)
    config.decode.update(beam_size=5, alpha=1.0)
    return config
