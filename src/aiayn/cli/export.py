"""Writes a run of the paper's architecture as a Marian folder, for transformers and CTranslate2."""

from pathlib import Path

from absl import flags

from aiayn.cli import process
from aiayn.cli.options import define_model, require
from aiayn.errors import UserError


def define(options: flags.FlagValues) -> None:
    define_model(options)
    flags.DEFINE_string("output", None, "a new folder", options)


def run(options: flags.FlagValues) -> None:
    require(options, "workdir", "output")
    if len(options.workdir) > 1:
        raise UserError("Marian cannot hold an ensemble; give one --workdir")
    if "://" in options.output:
        raise UserError("--output must be a folder on a local disk")
    process.keep_off_accelerators()

    from aiayn.interop.marian import export_marian
    from aiayn.runs.run import Run

    export_marian(Run(options.workdir[0]), Path(options.output).expanduser(), options.step, options.average)
    print(f"The model is in {options.output}")
