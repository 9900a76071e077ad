"""Shortening the imports that every job begins with."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_imports() -> Iterator[None]:
    """Import torch and transformers inside this."""
    gc.disable()  # Imports make a great many objects and almost no garbage.
    if "sklearn" not in sys.modules:
        # MLflow brings scikit-learn, and transformers then imports it for assisted generation, which we never use.
        # transformers remembers this answer. Users' rewards can still import it.
        from transformers.utils import is_sklearn_available

        sys.modules["sklearn"] = None  # type: ignore[assignment]
        is_sklearn_available()
        del sys.modules["sklearn"]
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
