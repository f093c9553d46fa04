"""Trains and scores a table of the paper: python test_scripts/table.py 5 --seeds 1 2 3. See docs/paper.md."""

import sys

from adllie.cli import main

main(["table", *sys.argv[1:]])
