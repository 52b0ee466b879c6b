"""Real target tokens a second in training: aiayn against its peers, on the same pairs at the same model size.

    make peers
    python -m experiments.benchmarks.training --config=tiny --config.data.train=multi30k:train

Takes a config and its overrides, with --rounds, --steps (a round) and --peers. The peers take none of its variants.
Every peer gets our allocator's settings, which help PyTorch too.
"""

import sys
import tempfile
from pathlib import Path

from absl import flags

from aiayn.cli import options
from aiayn.model.weights import Architecture
from aiayn.training.budget import flops_per_token
from experiments.benchmarks import job
from experiments.benchmarks.race import TUNED_ALLOCATOR, Contender, race

PEERS = {
    "eager": ("torch.nn.Transformer", "train_torch", "eager"),
    "compiled": ("torch.nn.Transformer, compiled", "train_torch", "compiled"),
    "eole": ("eole", "train_peer", "eole"),
    "marian": ("Marian", "train_peer", "marian"),
}


def main() -> None:
    given = flags.FlagValues()
    options.define_config(given)
    flags.DEFINE_integer("rounds", 7, "turns that each contender takes", flag_values=given)
    flags.DEFINE_integer("steps", 25, "in each turn", flag_values=given)
    flags.DEFINE_list("peers", list(PEERS), ", ".join(PEERS), flag_values=given)
    options.parse(given, sys.argv[1:])
    config = options.load_config(given)
    if {config.model.d_k, config.model.d_v} != {config.model.d_model / config.model.num_heads}:
        sys.exit("The peers need model.d_k = model.d_v = model.d_model / model.num_heads")
    with tempfile.TemporaryDirectory() as folder:
        tokenizer, facts = job.write_corpus(Path(folder), config)
        print(facts.summary(config.data.max_length))
        contenders = {
            "aiayn": Contender("train_aiayn", (folder, given.steps, config.compute.attention), TUNED_ALLOCATOR)
        }
        for name in given.peers:
            title, module, setting = PEERS[name]
            contenders[title] = Contender(module, (folder, given.steps, setting), TUNED_ALLOCATOR)
        lengths = (tokens / facts.pairs for tokens in facts.tokens)
        flops = flops_per_token(Architecture(config.model, tokenizer.size), *lengths)
        contenders["A large matrix product"] = Contender("matrix_product", (flops,), TUNED_ALLOCATOR)
        print(f"A target token takes {flops:,.0f} useful FLOPs\n")
        print(race(contenders, given.rounds))


if __name__ == "__main__":
    main()
