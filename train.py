"""`python train.py ...` is `qtorch train ...`."""

import sys

from qtorch.cli.main import run

if __name__ == "__main__":
    run(["train", *sys.argv[1:]])
