"""Table 1, measured: each mixer's time and memory against length. docs/variants.md has the results.

    python -m experiments.table1

One encoder layer's mixer, at `tiny`'s size, runs forward and backward over one sentence. Takes --config and its
overrides (a mixer's own setting goes with its model.mixer), --lengths, and --output, to which .csv and .png are added.
"""

import csv
import dataclasses
import sys
from pathlib import Path
from typing import Any

import jax
from absl import flags
from flax import nnx
from matplotlib.figure import Figure
from tabulate import tabulate

from aiayn.cli import options, process
from aiayn.config.schema import Config
from aiayn.model import variants
from aiayn.model.visibility import Segments
from experiments.benchmarks.layers import forward_and_backward, seconds

# The paper's cost of a layer, and the power of n in it. It has no state space.
ORDERS = {
    "attention": ("the paper: n²·d", 2),
    "window": ("the paper: r·n·d", 1),
    "convolution": ("the paper: k·n·d²", 1),
    "recurrent": ("the paper: n·d²", 1),
    "ssm": ("not in the paper: linear in n", 1),
}


def measure(config: Config, lengths: list[int], rounds: int = 5) -> list[dict[str, Any]]:
    def mix(mixer: variants.Mixer, x: jax.Array, ids: jax.Array) -> jax.Array:
        return mixer.mix(x, Segments(ids, ids), None, None)[0]

    records = []
    for name in ORDERS:
        mixer = variants.mixer(dataclasses.replace(config.model, mixer=name), config.compute, 0, False, nnx.Rngs(0))
        passes = {n: forward_and_backward(mixer, mix, 1, n, config.model.d_model) for n in lengths}
        for n, time in seconds(passes, rounds).items():
            figures = {"ms": 1e3 * time, "microseconds_a_token": 1e6 * time / n, "MiB": passes[n].bytes / 2**20}
            records.append({"mixer": name, "length": n} | {key: round(x, 2) for key, x in figures.items()})
    return records


def draw(records: list[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    time, memory = figure.subplots(1, 2)
    for name, (order, power) in ORDERS.items():
        lengths, ms, size = ([x[key] for x in records if x["mixer"] == name] for key in ("length", "ms", "MiB"))
        (line,) = time.loglog(lengths, ms, "o-", label=f"{name} ({order})")
        time.loglog(lengths, [ms[-1] * (n / lengths[-1]) ** power for n in lengths], ":", color=line.get_color())
        memory.loglog(lengths, size, "o-")
    for axes, label in ((time, "Forward and backward, ms"), (memory, "Temporary arrays, MiB")):
        axes.set(xlabel="Length n", ylabel=label)
        axes.set_xticks(lengths, [f"{n:,}" for n in lengths])
        axes.set_xticks([], minor=True)
        axes.spines[["top", "right"]].set_visible(False)
    time.legend(frameon=False, title="Dotted: that order of growth, through the last point", alignment="left")
    return figure


def main() -> None:
    process.restart_with_tuned_allocator()
    given = flags.FlagValues()
    options.define_config(given)
    given.set_default("config", "tiny")
    flags.DEFINE_list("lengths", "128,256,512,1024,2048,4096,8192", "in tokens", flag_values=given)
    flags.DEFINE_string("output", "runs/table1", "the files' name", flag_values=given)
    options.parse(given, sys.argv[1:])
    records = measure(options.load_config(given), sorted(map(int, given.lengths)))
    print(tabulate(records, "keys", "github"))
    Path(given.output).parent.mkdir(parents=True, exist_ok=True)
    with Path(f"{given.output}.csv").open("w") as file:
        csv.writer(file, lineterminator="\n").writerows([records[0], *(x.values() for x in records)])
    draw(records).savefig(f"{given.output}.png", dpi=110)


if __name__ == "__main__":
    main()
