"""A finished sweep's dev BLEU and parameters, beside each row's speed in training and in translation.

    python -m experiments.benchmarks.speeds runs/variants

Training's figure is the median that the run logged, and so has the mood of the machine at that time.
The rows translate their dev set here, warm and in turns.
"""

import statistics
import sys
import time

from tabulate import tabulate

import aiayn
from aiayn.cli.process import restart_with_tuned_allocator
from aiayn.sweeps import results

ROUNDS = 3


def main() -> None:
    restart_with_tuned_allocator()
    rows = [row for row in results.collect(sys.argv[1:], "dev", None)[0] if row.finished]
    models = [aiayn.load(row.finished[0].path) for row in rows]
    speeds: list[list[float]] = [[] for _ in rows]
    for _ in range(1 + ROUNDS):
        for row, model, own in zip(rows, models, speeds, strict=True):
            sources, began = row.texts("source")[0], time.perf_counter()
            outputs = model.translate(sources)
            seconds = time.perf_counter() - began
            own.append(sum(map(len, model.tokenizer.encode(outputs))) / seconds)
    table = [
        {
            "Row": row.name,
            "BLEU": f"{statistics.mean(row.scores('bleu')):.2f}",
            "PPL": f"{statistics.mean(row.scores('perplexity')):.2f}",
            "Parameters": f"{row.parameters:,}",
            "Training, tokens/s": f"{statistics.median(model.curves['tokens_per_second'].values[1:]):,.0f}",
            "Translation, tokens/s": f"{statistics.median(own[1:]):,.0f}",
        }
        for row, model, own in zip(rows, models, speeds, strict=True)
    ]
    print(tabulate(table, "keys", "github", disable_numparse=True))


if __name__ == "__main__":
    main()
