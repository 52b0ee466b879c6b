"""Experiment files: Python that defines `get_experiment`."""

import itertools
import re
import runpy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from aiayn.errors import UserError


@dataclass(frozen=True)
class Row:
    overrides: Mapping[str, Any] = field(default_factory=dict)
    config: str = ""  # in place of the experiment's
    seeds: Sequence[int] = ()  # in place of the experiment's
    paper: Mapping[str, float] = field(default_factory=dict)  # published figures, by the title of their column


@dataclass(frozen=True)
class Experiment:
    """The first row is the one that the others are tested against."""

    rows: Mapping[str, Row]
    config: str = ""
    seeds: Sequence[int] = ()  # the default is the config's one seed
    split: Literal["dev", "test"] = "dev"  # the scores to report

    def __post_init__(self) -> None:
        if not self.rows or self.split not in ("dev", "test"):
            raise UserError("an experiment needs at least one row, and a split that is dev or test")
        for name, row in self.rows.items():
            if not re.fullmatch(r"\w[\w.=+-]*", name):
                raise UserError(f"the row {name!r} is to be a folder; name it with letters, digits and _.=+- alone")
            if not isinstance(row, Row) or not (row.config or self.config):
                raise UserError(f"the row {name} must be a Row, with a config of its own or the experiment's")
            seeds = row.seeds or self.seeds
            if not (isinstance(row.overrides, Mapping) and isinstance(seeds, Sequence)):
                raise UserError(f"the row {name} must have a dictionary of overrides and a list of seeds")
            if seeds and "seed" in row.overrides:
                raise UserError(f"the row {name} has seeds, and also overrides the seed")


def grid(values: Mapping[str, Sequence[Any]]) -> dict[str, Row]:
    """A row for each combination, named like `d_ff=512+dropout=0.1`."""
    rows = {}
    for combination in itertools.product(*values.values()):
        overrides = dict(zip(values, combination, strict=True))
        name = "+".join(f"{key.rpartition('.')[2]}={value}" for key, value in overrides.items())
        name = re.sub(r"[^\w.=+-]", "_", name)
        if name in rows:
            raise UserError(f"two rows of the grid would be named {name}")
        rows[name] = Row(overrides)
    return rows


def read_experiment(path: Path) -> Experiment:
    if not path.is_file():
        raise UserError(f"there is no experiment file {path}")
    try:
        experiment = runpy.run_path(str(path))["get_experiment"]()
    except UserError:
        raise
    except Exception as error:  # the file is the user's own code
        raise UserError(f"cannot read the experiment {path}: {type(error).__name__}: {error}") from error
    if not isinstance(experiment, Experiment):
        raise UserError(f"get_experiment in {path} must return an aiayn.sweeps.Experiment")
    return experiment
