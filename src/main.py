"""`python -m src.main --config=configs/big_enfr.py` is `aiayn train` from a checkout."""

from aiayn.cli.main import main

if __name__ == "__main__":
    main()
