"""Work done in threads, ahead of whoever needs it."""

import collections
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")


def map_ahead(function: Callable[[A], B], items: Iterable[A], threads: int) -> Generator[B, None, None]:
    """Like `map`, but stays two results a thread in front. Unlike `Executor.map`, it does not read all items first."""
    with ThreadPoolExecutor(threads) as pool:
        running: collections.deque[Future[B]] = collections.deque()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > 2 * threads:
                yield running.popleft().result()
        yield from (future.result() for future in running)
