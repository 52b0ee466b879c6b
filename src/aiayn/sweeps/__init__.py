"""Many runs that answer one question: what they are, and the table that they make."""

from aiayn.sweeps.definition import Experiment, Row, grid, read_experiment

__all__ = ["Experiment", "Row", "grid", "read_experiment"]
