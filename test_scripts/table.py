"""Trains and scores a table of the paper: python test_scripts/table.py 5 --seeds 1 2 3. See docs/paper.md."""

from pathlib import Path

from adllie.paper.table_command import main

if __name__ == "__main__":
    main(Path(__file__).resolve().parent.parent / "options")
