"""Imports large libraries for less CPU."""

import gc
import sys
from importlib import import_module


def import_quickly(name: str) -> None:
    """Collections would find nothing, and Serve loads pandas only to encode data frames."""
    hides_pandas = sys.modules.setdefault("pandas", None) is None  # type: ignore[arg-type]
    gc.disable()
    try:
        import_module(name)
    finally:
        gc.enable()
        if hides_pandas:
            del sys.modules["pandas"]
