"""Each variant of `tiny` on Multi30k, at equal steps. docs/variants.md has the results.

aiayn sweep experiments/variants.py --workdir=runs/variants
python -m experiments.benchmarks.speeds runs/variants
"""

from aiayn.sweeps import Experiment, Row

SHARED = {"data.train": "multi30k:train", "data.dev": "multi30k:val", "train.steps": 600, "train.eval_every": 1000}
VARIANTS: dict[str, dict[str, object]] = {
    "attention": {},
    **{mixer: {"model.mixer": mixer} for mixer in ("window", "convolution", "recurrent", "ssm")},
    "hybrid": {"model.mixer": "ssm", "model.attention_every": 2},
    "rotary": {"model.positions": "rotary"},
    "swiglu": {"model.feed_forward": "swiglu"},
    "grouped_queries": {"model.num_kv_heads": 1},
    "shallow_decoder": {"model.num_decoder_layers": 1},
    "experts": {"model.num_experts": 8},
}


def get_experiment() -> Experiment:
    return Experiment({name: Row(SHARED | changes) for name, changes in VARIANTS.items()}, config="tiny")
