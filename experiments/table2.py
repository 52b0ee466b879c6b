"""Table 2: base and big on WMT14 English-German and English-French, scored on newstest2014. Not yet run.

aiayn sweep experiments/table2.py --workdir=runs/table2
aiayn report --workdir=runs/table2
"""

from aiayn.sweeps import Experiment, Row

# The paper's figures. Its FLOPs are time × the GPUs' sustained rate, and it gives one count for both languages.
PAPER = {
    "base_ende": {"BLEU": 27.3, "FLOPs": 3.3e18},
    "big_ende": {"BLEU": 28.4, "FLOPs": 2.3e19},
    "base_enfr": {"BLEU": 38.1, "FLOPs": 3.3e18},
    "big_enfr": {"BLEU": 41.8, "FLOPs": 2.3e19},
}


def get_experiment() -> Experiment:
    return Experiment({name: Row(config=name, paper=figures) for name, figures in PAPER.items()}, split="test")
