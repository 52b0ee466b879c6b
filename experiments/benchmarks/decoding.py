"""Output tokens a second in translation: aiayn against CTranslate2 and transformers, all with t5-small's weights.

    python -m experiments.benchmarks.decoding --input=newstest2014.en --reference=newstest2014.de

With --alone, each sentence is a call of its own, as in a conversation.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import sacrebleu

from aiayn.data.text import read_lines
from experiments.benchmarks import race
from experiments.benchmarks.race import CORES

MODEL, PREFIX, ALPHA = "google-t5/t5-small", "translate English to German: ", 0.6

Translate = Callable[[list[str]], list[str]]


def ours(folder: str, beam_size: int, setting: str, alone: bool) -> Translate:
    import aiayn

    model = aiayn.load(f"{folder}/aiayn")
    return lambda lines: model.translate(lines, beam_size, ALPHA, fast=setting == "fast")


def ctranslate2(folder: str, beam_size: int, setting: str, alone: bool) -> Translate:
    from ctranslate2 import Translator
    from sentencepiece import SentencePieceProcessor

    # One stream a core is its best for many sentences, and one stream on all cores for one.
    threads = {"intra_threads": CORES} if alone else {"inter_threads": CORES, "intra_threads": 1}
    translator = Translator(f"{folder}/ctranslate2", compute_type=setting, **threads)
    pieces = SentencePieceProcessor(f"{folder}/aiayn/tokenizer.model")

    def translate(lines: list[str]) -> list[str]:
        sources = pieces.encode([PREFIX + line for line in lines], out_type=str, add_eos=True)
        found = translator.translate_batch(sources, beam_size=beam_size, max_batch_size=32, length_penalty=ALPHA)
        return pieces.decode([x.hypotheses[0] for x in found])

    return translate


def transformers(folder: str, beam_size: int, setting: str, alone: bool) -> Translate:
    from transformers import AutoTokenizer, T5ForConditionalGeneration

    model, tokenizer = T5ForConditionalGeneration.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)

    def translate(lines: list[str]) -> list[str]:
        order, found = sorted(range(len(lines)), key=lambda n: len(lines[n])), []
        for start in range(0, len(lines), 16):
            batch = [PREFIX + lines[n] for n in order[start : start + 16]]
            inputs = tokenizer(batch, padding=True, return_tensors="pt")
            longest = inputs.input_ids.shape[1] + 50
            outputs = model.generate(**inputs, num_beams=beam_size, max_new_tokens=longest, early_stopping=True)
            found += tokenizer.batch_decode(outputs, skip_special_tokens=True)
        return [text for _, text in sorted(zip(order, found, strict=True))]

    return translate


CONTENDERS = {
    "aiayn": (ours, "exact"),
    "aiayn --fast": (ours, "fast"),
    "CTranslate2, float32": (ctranslate2, "float32"),
    "CTranslate2, int8": (ctranslate2, "int8"),
    "transformers": (transformers, ""),
}


def chosen(path: Path, count: int) -> list[str]:
    lines = read_lines(path)
    return lines[:: max(1, len(lines) // count)][:count]


def start(given: argparse.Namespace) -> Callable[[], int]:
    from aiayn.data.tokenizer import Tokenizer

    make, setting = CONTENDERS[given.serve]
    translate, lines = make(given.folder, given.beam_size, setting, given.alone), chosen(given.input, given.lines)
    tokenizer = Tokenizer(Path(given.folder, "aiayn/tokenizer.model").read_bytes())

    def work(lines: list[str] = lines) -> int:
        calls = [[line] for line in lines] if given.alone else [lines]
        found = [text for call in calls for text in translate(call)]
        Path(given.folder, f"{given.serve}.json").write_text(json.dumps(found))
        return sum(map(len, tokenizer.encode(found)))

    work(lines if make is ours else lines[:4])  # only aiayn has shapes to compile
    return work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input", type=Path, required=True)
    parser.add_argument("--lines", type=int, default=10**9, help="so many, taken evenly from the input")
    parser.add_argument("--reference", type=Path, help="to score each contender's translations")
    parser.add_argument("--beam_size", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--alone", action="store_true")
    parser.add_argument("--without", nargs="*", default=[], choices=list(CONTENDERS))
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.serve:
        return race.serve(lambda: start(given))

    with tempfile.TemporaryDirectory() as folder:
        tools = Path(sys.executable).parent  # in processes of their own, whose memory no contender inherits
        subprocess.run(
            [tools / "aiayn", "import", "--model", MODEL, "--prefix", PREFIX, f"--workdir={folder}/aiayn"], check=True
        )
        subprocess.run(
            [tools / "ct2-transformers-converter", "--model", MODEL, f"--output_dir={folder}/ctranslate2"], check=True
        )
        arguments = [*sys.argv[1:], f"--input={given.input.resolve()}", f"--folder={folder}"]
        contenders = {
            name: race.Contender("decoding", [*arguments, f"--serve={name}"], race.TUNED_ALLOCATOR)
            for name in CONTENDERS
            if name not in given.without
        }
        print(race.race(contenders, given.rounds))
        for name in contenders if given.reference else ():
            found = json.loads(Path(folder, f"{name}.json").read_text())
            print(f"{name}: {sacrebleu.corpus_bleu(found, [chosen(given.reference, given.lines)]).score:.2f} BLEU")
        return None


if __name__ == "__main__":
    main()
