"""The rows of the paper's Table 3: variations on the base model, scored on newstest2013 with no averaging.

    aiayn train --config=configs/table3.py:a_heads_4

experiments/table3.py runs them all. Not yet run on the full corpus.
"""

from aiayn import UserError
from aiayn.config.files import ConfigDict, override, read

ROWS = {
    "base": {},
    **{f"a_heads_{h}": {"model.num_heads": h, "model.d_k": 512 // h, "model.d_v": 512 // h} for h in (1, 4, 16, 32)},
    **{f"b_dk_{d_k}": {"model.d_k": d_k} for d_k in (16, 32)},
    **{f"c_layers_{n}": {"model.num_layers": n} for n in (2, 4, 8)},
    **{f"c_dmodel_{d}": {"model.d_model": d, "model.d_k": d // 8, "model.d_v": d // 8} for d in (256, 1024)},
    **{f"c_dff_{d_ff}": {"model.d_ff": d_ff} for d_ff in (1024, 4096)},
    "d_dropout_0": {"model.dropout": 0.0},
    "d_dropout_02": {"model.dropout": 0.2},
    "d_smoothing_0": {"train.label_smoothing": 0.0},
    "d_smoothing_02": {"train.label_smoothing": 0.2},
    "e_learned_positions": {"model.positions": "learned"},
    "big": {},  # big_ende
}


def get_config(row: str = "base") -> ConfigDict:
    if row not in ROWS:
        raise UserError(f"Table 3 has no row {row!r}; it has {', '.join(ROWS)}")
    protocol = {"data.test": "", "train.average": 1}
    return override(read("big_ende" if row == "big" else "base_ende"), protocol | ROWS[row])
