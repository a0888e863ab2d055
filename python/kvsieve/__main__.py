"""Runs the command line as `python -m kvsieve`."""

import sys

from kvsieve.cli import main

if __name__ == "__main__":
    sys.exit(main())
