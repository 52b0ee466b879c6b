"""Times single layers, forward and backward, in turns. Run, it compares eight experts with a dense layer.

python -m experiments.benchmarks.layers
"""

import dataclasses
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from aiayn.cli.process import restart_with_tuned_allocator
from aiayn.config import files
from aiayn.model import variants


class Pass(NamedTuple):
    run: Callable[[], object]
    bytes: int  # of the compiled program's temporary arrays


def forward_and_backward(layer: Any, call: Callable[..., jax.Array], rows: int, length: int, d_model: int) -> Pass:
    """`call(layer, x, segments)` gets random rows of one sentence each."""

    def both(layer: Any, x: jax.Array, direction: jax.Array, segments: jax.Array) -> Any:
        y, pull = jax.vjp(lambda layer, x: call(layer, x, segments), layer, x)
        return y, pull(direction)

    inputs = layer, *jax.random.normal(jax.random.key(0), (2, rows, length, d_model)), jnp.ones((rows, length), int)
    program = jax.jit(both).lower(*inputs).compile()
    return Pass(lambda: jax.block_until_ready(program(*inputs)), program.memory_analysis().temp_size_in_bytes)


def seconds(passes: Mapping[Hashable, Pass], rounds: int) -> dict[Any, float]:
    """The median of each. Every timing follows an untimed pass, as it would in training."""
    times: dict[Any, list[float]] = {name: [] for name in passes}
    for _ in range(rounds):
        for name, own in passes.items():
            own.run()
            began = time.perf_counter()
            own.run()
            times[name].append(time.perf_counter() - began)
    return {name: statistics.median(own) for name, own in times.items()}


def _with_balance_loss(experts: Any, x: jax.Array, segments: jax.Array) -> jax.Array:
    y, routing = experts(x, segments)
    return y.at[0, 0, 0].add(routing.imbalance)  # or it would be compiled away


def main() -> None:
    restart_with_tuned_allocator()
    print("| Size | Tokens | Dense | 8 experts | Their share of its speed | 32 experts |\n" + "|---" * 6 + "|")
    for name, rows in (("tiny", 32), ("tiny", 256), ("base_ende", 16), ("base_ende", 128)):
        model = files.load(name).model
        dense = variants.feed_forward(dataclasses.replace(model, d_ff=2 * model.d_ff), nnx.Rngs(0))
        passes = {1: forward_and_backward(dense, lambda layer, x, _: layer(x), rows, 64, model.d_model)}
        for count in (8, 32):
            routed = variants.feed_forward(dataclasses.replace(model, num_experts=count), nnx.Rngs(0))
            passes[count] = forward_and_backward(routed, _with_balance_loss, rows, 64, model.d_model)
        one, eight, many = (1000 * x for x in seconds(passes, 5).values())
        print(f"| `{name}` | {rows * 64:,} | {one:.0f} ms | {eight:.0f} ms | {one / eight:.0%} | {many:.0f} ms |")


if __name__ == "__main__":
    main()
