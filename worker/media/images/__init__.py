"""images"""

from pathlib import Path

from shared.models.spec import Defaults
from worker.backends.source import Source
from worker.engine.protocol import Engine


def matches(path: Path) -> bool:
    return False


def load(source: Source, defaults: Defaults) -> tuple[Engine, dict[str, str]]:
    raise NotImplementedError
