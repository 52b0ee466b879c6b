"""eole and Marian, run through their own commands with a job's model and recipe. Each of our pieces is a word to them.

They conflict with our dependencies, so they have an environment of their own, which `make peers` installs.
"""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from aiayn.config.schema import Config
from experiments.benchmarks import job

BIN = Path(__file__).parents[2] / ".venv-peers/bin"
FOREVER = 10**8


def write_text(path: Path, sentences: Iterable[np.ndarray]) -> Path:
    path.write_text("".join(" ".join(map(str, ids[:-1])) + "\n" for ids in sentences))
    return path


def _corpus(folder: Path) -> list[str]:
    sides = zip(("source", "target"), zip(*job.pairs(folder), strict=True), strict=True)
    return [str(write_text(folder / f"{name}.txt", side)) for name, side in sides]


def _peak_rate(config: Config) -> float:
    return config.train.learning_rate or (config.model.d_model * config.train.warmup_steps) ** -0.5


def eole(folder: Path, report_every: int, cores: int) -> list[str]:
    """Token batches from large sorted buckets, a loader process, and none of the logging that costs time."""
    config, (source, target) = job.config(folder), _corpus(folder)
    model, train, parts = config.model, config.train, job.micro_batches(config)
    (folder / "vocabulary.txt").write_text("".join(f"{n}\t1\n" for n in range(2, config.data.vocab_size)))
    settings = {
        "data": {"corpus": {"path_src": source, "path_tgt": target}},
        "src_vocab": str(folder / "vocabulary.txt"),
        "src_vocab_size": config.data.vocab_size,
        "vocab_size_multiple": 8,
        "share_vocab": True,
        "report_every": report_every,
        "seed": 1,
        "model": {
            "architecture": "transformer",
            "layers": model.num_layers,
            "hidden_size": model.d_model,
            "heads": model.num_heads,
            "transformer_ff": model.d_ff,
            "embeddings": {"word_vec_size": model.d_model, "position_encoding_type": "SinusoidalInterleaved"},
            "share_embeddings": True,
            "share_decoder_embeddings": True,
        },
        "training": {
            "model_path": str(folder / "eole"),
            "self_attn_backend": "pytorch",
            "log_attention_entropy": False,
            "batch_type": "tokens",
            "normalization": "tokens",
            "batch_size": train.tokens_per_step // parts,
            "batch_size_multiple": 8,
            "accum_count": [parts],
            "bucket_size": 32_768,
            "num_workers": 1,
            "optim": "adam",
            "adam_beta2": 0.98,
            "decay_method": "noam",
            "learning_rate": _peak_rate(config) * (model.d_model * train.warmup_steps) ** 0.5,
            "warmup_steps": train.warmup_steps,
            "max_grad_norm": 0,
            "param_init_method": "xavier_uniform",
            "dropout": [model.dropout],
            "attention_dropout": [model.attention_dropout],
            "label_smoothing": train.label_smoothing,
            "train_steps": FOREVER,
            "valid_steps": FOREVER,
            "save_checkpoint_steps": FOREVER,
        },
    }
    (folder / "eole.yaml").write_text(json.dumps(settings))
    return [str(BIN / "eole"), "train", "-config", str(folder / "eole.yaml")]


def marian(folder: Path, report_every: int, cores: int) -> list[str]:
    """Synchronous updates with a worker a core, on batches sorted by length."""
    config, vocabulary = job.config(folder), folder / "vocabulary.yml"
    model, train = config.model, config.train
    vocabulary.write_text(json.dumps({"</s>": 0, "<unk>": 1} | {str(n): n for n in range(2, config.data.vocab_size)}))
    settings = {
        "model": str(folder / "marian.npz"),
        "train-sets": _corpus(folder),
        "vocabs": [str(vocabulary)] * 2,
        "type": "transformer",
        "enc-depth": model.num_layers,
        "dec-depth": model.num_layers,
        "dim-emb": model.d_model,
        "transformer-heads": model.num_heads,
        "transformer-dim-ffn": model.d_ff,
        "transformer-ffn-activation": "relu",
        "transformer-dropout": model.dropout,
        "tied-embeddings-all": True,
        "cpu-threads": cores,
        "sync-sgd": True,
        "mini-batch-words": train.tokens_per_step,  # of a whole update, which the delay cuts up
        "optimizer-delay": job.micro_batches(config),
        "maxi-batch": 1000,
        "maxi-batch-sort": "trg",
        "shuffle-in-ram": True,
        "max-length": config.data.max_length + 1,
        "cost-type": "ce-sum",
        "label-smoothing": train.label_smoothing,
        "learn-rate": _peak_rate(config),
        "lr-warmup": train.warmup_steps,
        "lr-decay-inv-sqrt": [train.warmup_steps],
        "optimizer-params": [0.9, 0.98, 1e-9],
        "clip-norm": 0,
        "disp-freq": report_every,
        "disp-label-counts": True,
        "save-freq": FOREVER,
        "seed": 1,
    }
    if model.norm == "pre":
        settings |= {"transformer-preprocess": "n", "transformer-postprocess": "da", "transformer-postprocess-top": "n"}
    (folder / "marian.yml").write_text(json.dumps(settings))
    return [str(BIN / "pymarian"), "train", "--config", str(folder / "marian.yml")]


def marian_decoder(folder: Path, source: Path, cores: int) -> list[str]:
    """Translates with what `marian` trained, by the published search."""
    files = ["--models", folder / "marian.npz", "--vocabs", *[folder / "vocabulary.yml"] * 2, "--input", source]
    search = ["--beam-size", 5, "--normalize", 1, "--mini-batch", 16, "--cpu-threads", cores, "--quiet"]
    return list(map(str, [BIN / "pymarian", "decode", *files, *search]))


def reported_tokens(log: Iterable[str]) -> Iterator[int]:
    """The real target tokens between one of either peer's reports and the next."""
    for line in log:
        if found := re.search(
            r"sents: +(\d+); bsz: +\d+/ *(\d+)/ *(\d+);", line
        ):  # eole: sentences, and a batch's means
            sentences, tokens, in_a_batch = map(int, found.groups())
            yield tokens * round(sentences / in_a_batch)
        elif found := re.search(r"Cost \S+ \* ([\d,]+) @", line):
            yield int(found[1].replace(",", ""))
        elif "rror" in line:
            print(line, end="")
