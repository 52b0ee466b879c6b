"""Table 3 at full size, on WMT14 English-German, with three seeds for base. Not yet run.

aiayn sweep experiments/table3.py --workdir=runs/table3
aiayn report --workdir=runs/table3
"""

from aiayn.sweeps import Experiment, Row

# The paper's figures: perplexity, BLEU, and millions of parameters where it prints them.
PAPER = {
    "base": (4.92, 25.8, 65),
    "a_heads_1": (5.29, 24.9),
    "a_heads_4": (5.00, 25.5),
    "a_heads_16": (4.91, 25.8),
    "a_heads_32": (5.01, 25.4),
    "b_dk_16": (5.16, 25.1, 58),
    "b_dk_32": (5.01, 25.4, 60),
    "c_layers_2": (6.11, 23.7, 36),
    "c_layers_4": (5.19, 25.3, 50),
    "c_layers_8": (4.88, 25.5, 80),
    "c_dmodel_256": (5.75, 24.5, 28),
    "c_dmodel_1024": (4.66, 26.0, 168),
    "c_dff_1024": (5.12, 25.4, 53),
    "c_dff_4096": (4.75, 26.2, 90),
    "d_dropout_0": (5.77, 24.6),
    "d_dropout_02": (4.95, 25.5),
    "d_smoothing_0": (4.67, 25.3),
    "d_smoothing_02": (5.47, 25.7),
    "e_learned_positions": (4.92, 25.7),
    "big": (4.33, 26.4, 213),
}


def get_experiment() -> Experiment:
    rows = {
        name: Row(
            config=f"table3:{name}",
            seeds=(0, 1, 2) if name == "base" else (0,),
            paper=dict(zip(("perplexity", "BLEU", "parameters (M)"), figures, strict=False)),
        )
        for name, figures in PAPER.items()
    }
    return Experiment(rows)
