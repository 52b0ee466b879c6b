"""Progress of long work: a bar on a terminal, plain lines in a log."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator

from tqdm import tqdm

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 30


@contextlib.contextmanager
def progress(
    label: str, total: int | None, unit: str, done: int = 0, lines: bool = True, shown: bool = True
) -> Iterator[Callable[[int], object]]:
    """Yields a function to call with each amount of work finished. Quick work shows nothing.

    Work that logs its own lines turns `lines` off.
    """
    if shown and sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
        with tqdm(desc=label, total=total, initial=done, unit=f" {unit}", leave=False, delay=1, smoothing=0.02) as bar:
            yield bar.update
        return

    last_line = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        if shown and lines and time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            log.info("%s: %s %s", label, f"{done:,} of {total:,}" if total else f"{done:,}", unit)

    yield advance
