"""The time of every command and the main Python calls: with nothing compiled, again, and on a far larger input.

    python -m experiments.benchmarks.commands --workdir=runs/tiny --corpus=multi30k/train

The workdir is a finished run of `tiny`, and the corpus a prefix with at least 10,000 pairs in its languages.
The corpus is repeated to make the large one. Data is prepared, and t5-small downloaded, before they are needed.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from absl import flags
from huggingface_hub import snapshot_download

import aiayn
from aiayn.cli import options
from aiayn.data import sources, text
from aiayn.runs.run import Run

T5_FILES = ["config.json", "spiece.model", "*token*.json", "*.safetensors"]
SWEEP = """
from aiayn.sweeps import Experiment, Row
def get_experiment():
    return Experiment({"base": Row()}, config="tiny", seeds=range(%d))
"""


def timed(work: Callable[..., object], *arguments: object) -> str:
    began = time.perf_counter()
    work(*arguments)
    return f"{time.perf_counter() - began:.2f} s"


def commands(run: Path, folder: Path, sentences: dict[int, str], t5: str) -> dict[str, list[list[str]]]:
    """For each row of the table, the arguments for the usual input and for the large. {n} is the attempt."""
    data = Run(run).config.data

    def files(lines: int) -> list[Path]:
        return [folder / f"{lines}.{language}" for language in (data.source, data.target)]

    def corpus(lines: int) -> list[str]:
        settings = {"source": data.source, "target": data.target, "train": folder / str(lines), "dev": folder / "10"}
        return [f"--config.data.{key}={value}" for key, value in (settings | {"test": "", "cache_dir": folder}).items()]

    def train(name: str, steps: int) -> list[str]:
        short = [f"--config.train.steps={steps}", "--config.train.tokens_per_step=256", "--config.model.norm=post"]
        return ["train", f"--config={name}", f"--workdir={folder}/{name}{{n}}", *short, *corpus(29_000)]

    sizes, lines, model = ("tiny", "base_ende"), (1000, 10_000), f"--workdir={run}"
    return {
        "`prepare`: 29,000 pairs, 290,000": [["prepare", "--config=tiny", *corpus(n)] for n in (29_000, 290_000)],
        "`prepare` with base's vocabulary": [["prepare", "--config=base_ende", *corpus(29_000)]],
        "`train`, 2 steps and scoring: tiny, base": [train(name, 2) for name in sizes],
        "`train`, resumed for 2 more": [train(name, 4) for name in sizes],
        "`average`: tiny, base": [["average", f"--workdir={folder}/{name}{{n}}", "--last=2"] for name in sizes],
        "`export`: tiny, base": [
            ["export", f"--workdir={folder}/{name}{{n}}", f"--output={folder}/marian{{n}}"] for name in sizes
        ],
        "`plan`: tiny, big": [["plan", f"--config={name}"] for name in ("tiny", "big_enfr")],
        "`translate`: 1,000 lines, 10,000": [["translate", model, f"--input={files(n)[0]}"] for n in lines],
        "`score`": [["score", model, f"--source={files(n)[0]}", f"--target={files(n)[1]}"] for n in lines],
        "`evaluate` of a file": [
            ["evaluate", f"--hypothesis={files(n)[1]}", f"--reference={files(n)[1]}"] for n in lines
        ],
        "`attention`: 1 sentence, 10 as one": [
            ["attention", model, f"--text={sentence}", f"--output={folder}/view.html"]
            for sentence in sentences.values()
        ],
        "`import` of t5-small": [["import", f"--model={t5}", f"--workdir={folder}/t5{{n}}"]],
        "`sweep` of 2 steps: 1 trial, 4": [
            ["sweep", f"{folder}/sweep{n}.py", f"--workdir={folder}/sweep{{n}}", *train("tiny", 2)[3:]] for n in (1, 4)
        ],
        "`report` of those": [["report", f"--workdir={folder}/sweep{{n}}"]] * 2,
    }


def main() -> None:
    given = flags.FlagValues()
    flags.DEFINE_string("workdir", None, "a finished run", given)
    flags.DEFINE_string("corpus", None, "the prefix of two files", given)
    options.parse(given, sys.argv[1:])
    options.require(given, "workdir", "corpus")
    data = Run(given.workdir).config.data
    source, target = text.read_aligned(*sources.locate(given.corpus, data.source, data.target, data.cache))
    sentences = {n: " ".join(source[:n]) for n in (1, 10)}
    t5 = snapshot_download("google-t5/t5-small", allow_patterns=T5_FILES)
    print("| | Cold | Warm | The larger input, cold |\n" + "|---" * 4 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for count in (10, 1000, 10_000, 29_000, 290_000):
            for language, side in ((data.source, source), (data.target, target)):
                (folder / f"{count}.{language}").write_text("".join(f"{side[n % len(side)]}\n" for n in range(count)))
        for count in (1, 4):
            (folder / f"sweep{count}.py").write_text(SWEEP % count)
        for row, (title, (usual, *large)) in enumerate(commands(Path(given.workdir), folder, sentences, t5).items()):

            def call(attempt: int, arguments: list[str], cache: Path = folder / f"compiled{row}") -> None:
                command = [sys.executable, "-m", "aiayn", *(x.replace("{n}", str(attempt)) for x in arguments)]
                compiled = {"JAX_COMPILATION_CACHE_DIR": str(cache / str(attempt // 2))}
                subprocess.run(command, env=os.environ | compiled, stdout=subprocess.DEVNULL, check=True)

            times = [timed(call, *attempt) for attempt in enumerate([usual, usual, *large])]
            print(f"| {title} | {' | '.join([*times, ''][:3])} |", flush=True)
        times = [timed(aiayn.load, folder / name) for name in ("tiny0", "tiny1", "base_ende2")]
        print(f"| `aiayn.load`, after imports: tiny, base | {' | '.join(times)} |")
    model = aiayn.load(given.workdir)
    calls: dict[str, Callable[[int], object]] = {
        "translate": lambda n: model.translate(source[: 1000 * n]),
        "score": lambda n: model.score(source[: 1000 * n], target[: 1000 * n]),
        "attention": lambda n: model.attention(sentences[n]),
    }
    for name, work in calls.items():
        print(f"| `model.{name}` | {' | '.join(timed(work, n) for n in (1, 1, 10))} |", flush=True)


if __name__ == "__main__":
    main()
