"""Imports torch and transformers as quickly and as quietly as they allow."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_transformers(*, is_verbose: bool = False) -> Iterator[None]:
    """Pause garbage collection, which would repeatedly scan the million lasting objects that the imports make."""
    # The tokeniser's own threads would only compete with the engine's.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    num_modules = len(sys.modules)
    gc.disable()
    try:
        from transformers.utils import logging

        logging.disable_progress_bar()
        if not is_verbose:
            logging.set_verbosity_error()
        yield
    finally:
        if len(sys.modules) > num_modules:
            gc.freeze()
        gc.enable()
