"""A constituency parser that a CPU can train on your own treebank. docs/parsing.md has its time and score on CRAFT.

aiayn train --config=parsing_tiny --config.data.train=treebank/train.ptb --config.data.dev=treebank/dev.ptb
"""

from aiayn.config.files import ConfigDict, read


def get_config() -> ConfigDict:
    config = read("tiny")
    config.data.update(task="parsing", target="ptb", vocab_size=4000, max_length=170)
    config.model.next_word = True
    config.train.update(steps=6000, eval_every=10_000, save_every=250)  # so wide a beam is slow to evaluate
    config.decode.update(beam_size=16, alpha=0.3, extra_length=300)
    return config
