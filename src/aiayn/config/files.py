"""Config files: Python that edits a locked ConfigDict, which is frozen once its overrides are in."""

import dataclasses
import inspect
import json
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from aiayn.config import schema
from aiayn.errors import UserError
from aiayn.paths import locate

_PACKAGE = Path(__file__).parents[1]
# A wheel carries configs/ inside the package; a checkout keeps it at the top.
BUNDLED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parents[1] / "configs"


def defaults() -> ConfigDict:
    """The paper's base model, without a corpus. It is locked: a misspelt key raises."""
    return ConfigDict(dataclasses.asdict(schema.Config())).lock()


def split_name(name: str) -> tuple[str, str]:
    """A config's file and its row, which may be empty."""
    file, colon, row = name.rpartition(":")
    return (file, row) if colon and "/" not in row else (name, "")


def read(name: str) -> ConfigDict:
    """The settings in a bundled config, a Python file or a run's config.json. `file:row` is `get_config("row")`."""
    file, argument = split_name(name)
    path = locate(file if Path(file).suffix else BUNDLED / f"{file}.py")
    if not path.exists():
        bundled = ", ".join(sorted(path.stem for path in BUNDLED.glob("*.py")))
        raise UserError(f"there is no config {file}; give a file, or one of {bundled}")
    try:
        if path.suffix == ".json":
            return override(defaults(), schema.flatten(schema.settings_in(json.loads(path.read_bytes()))))
        get_config = runpy.run_path(str(path))["get_config"]
        if argument and not inspect.signature(get_config).parameters:
            raise UserError(f"{file} has no rows; leave out ':{argument}'")
        return ConfigDict(get_config(argument) if argument else get_config()).lock()
    except UserError:
        raise
    except Exception as error:  # the file is the user's own code
        raise UserError(f"cannot read the config {path}: {type(error).__name__}: {error}") from error


def override(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Sets dotted keys. Text, as a command line gives it, takes the type of the setting."""
    known = schema.default_values()
    for key, value in overrides.items():
        if key not in known:
            raise schema.unknown_key(key)
        kind = type(known[key])
        try:
            if isinstance(value, str):
                value = {"true": True, "false": False}[value.lower()] if kind is bool else kind(value)
            config.update_from_flattened_dict({key: value})
        except (KeyError, TypeError, ValueError):
            raise UserError(f"{key} is {value!r}, but must be of type {kind.__name__}") from None
    return config


def load(name: str, overrides: Mapping[str, Any] | None = None) -> schema.Config:
    return schema.freeze(override(read(name), overrides or {}).to_dict())
