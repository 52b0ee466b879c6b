"""`python -m aiayn` is the command, for where `aiayn` is not on the path."""

from aiayn.cli.main import main

if __name__ == "__main__":
    main()
