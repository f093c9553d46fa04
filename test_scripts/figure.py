"""Draws a figure of the paper: python test_scripts/figure.py variance, noise or crops. See docs/paper.md."""

from adllie.paper.figure_command import main

if __name__ == "__main__":
    main()
