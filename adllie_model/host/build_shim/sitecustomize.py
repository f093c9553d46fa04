"""Lets BasicSR's unmodified setup.py run on Python 3.13 or later.

It executes version.py inside a function and reads `__version__` from `locals()`, which no longer works (PEP 667).
"""

import runpy
import sys
from typing import Any


def _define_version(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "exec" and getattr(arguments[0], "co_filename", None) == "basicsr/version.py":
        caller = sys._getframe(1)
        if caller.f_code.co_name == "get_version":
            caller.f_locals["__version__"] = runpy.run_path("basicsr/version.py")["__version__"]


sys.addaudithook(_define_version)
