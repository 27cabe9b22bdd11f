"""Makes `python -m mlfc` the same as the `mlfc` command."""

from mlfc.cli import main

if __name__ == "__main__":
    main()
