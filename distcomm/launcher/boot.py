"""What mpiexec starts: `boot.py MODULE FUNCTION WORD...` calls a function of this package with the words.

The packages' `__init__` files are passed over. They load NumPy and the compiled core, which would double the time that
a rank takes to start.
"""

import importlib
import os
import sys
import types
from urllib.parse import unquote_to_bytes

if __name__ == "__main__":
    here = os.path.dirname(__file__)
    for name, folder in ("distcomm", os.path.dirname(here)), ("distcomm.launcher", here):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [folder]
    module, function, *words = (os.fsdecode(unquote_to_bytes(word.removeprefix("+"))) for word in sys.argv[1:])
    getattr(importlib.import_module(f"distcomm.launcher.{module}"), function)(*words)
