"""Draws a figure of the paper: python test_scripts/figure.py variance, noise or crops. See docs/paper.md."""

import sys

from adllie.cli import main

main(["figure", *sys.argv[1:]])
