"""The speed limit: a large matrix product, counted in the tokens it would train. Argument: a token's useful FLOPs."""

import sys
from collections.abc import Callable

from experiments.benchmarks import race

SIZE, REPEATS = 4096, 4


def start() -> Callable[[], int]:
    import jax

    x, product = jax.random.normal(jax.random.key(0), (SIZE, SIZE)), jax.jit(jax.numpy.matmul)

    def work() -> int:
        for _ in range(REPEATS):
            product(x, x).block_until_ready()
        return round(2 * SIZE**3 * REPEATS / float(sys.argv[1]))

    work()
    return work


if __name__ == "__main__":
    race.serve(start)
