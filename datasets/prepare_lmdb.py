"""The same as `adllie lmdb`: python datasets/prepare_lmdb.py ROOT -o DIR"""

import sys

from adllie.cli import main

if __name__ == "__main__":
    main(["lmdb", *sys.argv[1:]])
