"""Imports torch and transformers as quickly and as quietly as they allow."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_transformers(*, is_verbose: bool = False) -> Iterator[None]:
    """Imports make a million objects that stay for good, and the collector would go through them again and again."""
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
