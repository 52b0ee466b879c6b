"""A model of 2.3M parameters for your own text, on a laptop. docs/performance.md has its time and score on Multi30k.

    aiayn train --config=tiny --workdir=runs/mine --config.data.source=en --config.data.target=de \\
        --config.data.train=corpus/train --config.data.dev=corpus/val --config.data.test=corpus/test

This is not the paper's recipe: pre-norm, Muon and a linear decay get much further in a short run.
"""

from aiayn.config.files import ConfigDict, defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.model.update(num_layers=4, d_model=128, d_ff=256, num_heads=4, d_k=32, d_v=32, norm="pre")
    config.data.update(vocab_size=8000, max_length=512)
    config.train.update(optimizer="muon", schedule="linear", learning_rate=0.006, warmup_steps=100, weight_decay=0.05)
    config.train.update(steps=1500, tokens_per_step=2048, eval_every=500, save_every=100, average=2)
    return config
