"""Turns a Hugging Face T5 model into a run directory that translates, scores and fine-tunes."""

from absl import flags

from aiayn.cli import process
from aiayn.cli.options import require


def define(options: flags.FlagValues) -> None:
    flags.DEFINE_string("model", None, "a name on the hub, such as google-t5/t5-small, or a folder", options)
    flags.DEFINE_string("workdir", None, "the run's directory", options)
    flags.DEFINE_string("prefix", "", 'goes before each input, such as "translate English to German: "', options)
    flags.DEFINE_string("source", "en", "the input's language, which names corpus files; the default is en", options)
    flags.DEFINE_string("target", "de", "the output's language; the default is de", options)


def run(options: flags.FlagValues) -> None:
    require(options, "model", "workdir")
    process.keep_off_accelerators()

    from aiayn.interop.t5 import import_t5

    import_t5(options.model, options.workdir, options.prefix, options.source, options.target)
    print(f"The run is in {options.workdir}. Next: aiayn translate --workdir={options.workdir}")
