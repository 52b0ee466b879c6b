"""Table 3 scaled down to Multi30k and a CPU. docs/experiments.md has the results.

aiayn sweep experiments/table3_multi30k.py --workdir=runs/table3_multi30k
"""

import dataclasses
from pathlib import Path

from aiayn.config import files, schema
from aiayn.sweeps import Experiment, read_experiment

# The rule: in every row, each of these is divided by so much. All else stays the paper's, equation 3 included.
DIVISORS = {
    **dict.fromkeys(("model.d_model", "model.d_ff", "model.d_k", "model.d_v", "data.vocab_size"), 8),
    "model.num_layers": 2,
    "train.steps": 64,
    "train.tokens_per_step": 16,
    "train.warmup_steps": 10,
}
CORPUS = {"data.train": "multi30k:train", "data.dev": "multi30k:val"}


def get_experiment() -> Experiment:
    rows = {}
    for name, row in read_experiment(Path(__file__).with_name("table3.py")).rows.items():
        full = schema.flatten(files.read(row.config).to_dict())
        scaled = {key: full[key] // divisor for key, divisor in DIVISORS.items()}
        rows[name] = dataclasses.replace(row, overrides=scaled | CORPUS)
    return Experiment(rows)
