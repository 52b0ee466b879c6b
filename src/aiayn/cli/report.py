"""Turns a sweep or any runs, finished or not, into a table, and with --plot a figure."""

import logging
from pathlib import Path

from absl import flags

from aiayn.cli import process
from aiayn.cli.options import require
from aiayn.cli.streams import output_to
from aiayn.errors import UserError

log = logging.getLogger(__name__)


def define(options: flags.FlagValues) -> None:
    flags.DEFINE_multi_string("workdir", None, "a sweep, a run or a folder of runs; it may be repeated", options)
    flags.DEFINE_enum("format", "markdown", ["markdown", "csv", "latex"], "the default is markdown", options)
    flags.DEFINE_enum("split", None, ["dev", "test"], "the default is the sweep's, or dev", options)
    flags.DEFINE_string("baseline", None, "the row to test the others against; the default is the first", options)
    flags.DEFINE_string("output", None, "a file for the table; the default is standard output", options)
    flags.DEFINE_string("plot", None, "a .png, .pdf or .svg file for the figure", options)


def run(options: flags.FlagValues) -> None:
    require(options, "workdir")
    picture = Path(options.plot or "").suffix[1:].lower()
    if options.plot and picture not in ("png", "pdf", "svg"):
        raise UserError(f"--plot is {options.plot}, but must end in .png, .pdf or .svg")
    process.keep_off_accelerators()

    from aiayn.sweeps import results, table

    rows, waiting = results.collect(options.workdir, options.split, options.baseline)
    if waiting:
        log.info("Not started: %s", ", ".join(waiting))
    records = table.records(rows)
    if options.plot:
        from aiayn.sweeps.figure import draw

        with output_to(options.plot) as file:
            draw(rows).savefig(file, format=picture, dpi=110)
    with output_to(options.output) as file:
        file.write(
            (table.as_csv(records) if options.format == "csv" else table.as_text(records, options.format)).encode()
        )
