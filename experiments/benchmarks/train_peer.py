"""eole's or Marian's side of a training benchmark. Arguments: the job, steps a round, the peer.

The peer trains on and on, and is paused between its turns.
"""

import atexit
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import psutil

from experiments.benchmarks import peers, race


def start() -> Callable[[], int]:
    folder, steps, name = sys.argv[1:]
    command = {"eole": peers.eole, "marian": peers.marian}[name](Path(folder), int(steps), race.CORES)
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    reports = peers.reported_tokens(process.stdout)

    def send(number: int) -> None:
        for member in [*process.children(recursive=True), process]:
            member.send_signal(number)

    def work() -> int:
        send(signal.SIGCONT)
        tokens = next(reports)
        send(signal.SIGSTOP)
        return tokens

    atexit.register(send, signal.SIGKILL)
    work()
    return work


if __name__ == "__main__":
    race.serve(start)
