"""What must hold before a worker is started for a model."""

from importlib.util import find_spec
from pathlib import Path

from shared.errors import FatalError
from shared.keys import MODEL_NAME

_WORKER_PACKAGES = ["torch", "transformers", "psutil", "PIL"]
_PACKAGES = {"worker": _WORKER_PACKAGES, "all": [*_WORKER_PACKAGES, "filelock"]}


def served_name(source: str, name: str | None) -> str:
    """A model is served under the given name, else its hub id, else its file's or folder's name."""
    path = Path(source).expanduser()
    is_local = path.exists() or source.startswith((".", "/", "~"))
    name = name or (path.absolute().name if is_local else source)
    if not MODEL_NAME.fullmatch(name):
        raise FatalError(f"{name!r} cannot be a model's name, which must match {MODEL_NAME.pattern}; give a --name.")
    return name


def require_packages(extra: str) -> None:
    if missing := [package for package in _PACKAGES[extra] if not find_spec(package)]:
        raise FatalError(f"This needs {missing[0]}; install it with: pip install '.[{extra}]'.")
