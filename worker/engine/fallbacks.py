"""The faster ways of running a model that a worker had to give up."""

import logging

from shared.errors import FatalError

logger = logging.getLogger(__name__)


class Fallbacks:
    def __init__(self, path: str) -> None:
        """`path` is --path. Any but auto makes falling back an error."""
        self._path = path
        self._sentences: list[str] = []

    def add(self, given_up: str, cause: str) -> None:
        if self._path != "auto":
            raise FatalError(f"--path is {self._path}, which rules out falling back from {given_up}: {cause}.")
        if (sentence := f"Fell back from {given_up}: {cause}.") not in self._sentences:
            logger.warning("Falling back from %s: %s.", given_up, cause)
            self._sentences.append(sentence)

    def __str__(self) -> str:
        """For `baton status`."""
        return " ".join(self._sentences)
