"""The `aiayn` command: flags and wiring only."""
