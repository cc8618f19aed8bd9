"""The packages that only some models need."""

from collections.abc import Iterable
from importlib.util import find_spec

from shared.errors import FatalError, install_line


def require(extra: str, modules: Iterable[str]) -> None:
    if missing := [module for module in modules if not find_spec(module)]:
        raise FatalError(f"This model needs {missing[0]}; install it with: {install_line(extra)}")
