"""The paper's big model on WMT14 English-French: 41.8 BLEU in the paper, after 3.5 days on 8 P100s.

    aiayn train --config=big_enfr

Not yet run on the full corpus.
"""

from aiayn.config.files import ConfigDict, read


def get_config() -> ConfigDict:
    config = read("big_ende")
    config.data = read("base_enfr").data
    config.model.dropout = 0.1  # section 6.1: less than for English-German
    return config
