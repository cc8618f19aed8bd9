"""What must hold before a worker is started for a model."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from shared.errors import FatalError, install_line
from shared.models.files import is_model_file, read_model_file, read_models_dir
from shared.models.spec import ModelSpec, as_hub_id
from shared.redis.names import MODEL_NAME
from shared.settings import WorkerSettings

_WORKER_PACKAGES = ["torch", "transformers", "psutil", "PIL", "llguidance"]
_PACKAGES = {"worker": _WORKER_PACKAGES, "all": [*_WORKER_PACKAGES, "filelock"]}


@dataclass(frozen=True)
class Served:
    name: str
    # As `baton worker` takes it.
    given: str
    spec: ModelSpec | None = None


def find_models(given: list[str], settings: WorkerSettings) -> list[Served]:
    """With none given, all those of --models-dir."""
    are_files = given and all(map(_is_file, given))
    declared = read_models_dir(settings.models_dir) if settings.models_dir and not are_files else []
    if not given:
        return [Served(file.name, str(file.path), file) for file in declared]
    return [served for one in given for served in _find(one, settings.name, declared)]


def _is_file(given: str) -> bool:
    return is_model_file(Path(given))


def _find(given: str, name: str | None, declared: list[ModelSpec]) -> list[Served]:
    if _is_file(given):
        if not (files := read_model_file(Path(given).expanduser())):
            raise FatalError(f"{given} holds no model.")
        if name and len(files) > 1 and not (files := [file for file in files if file.name == name]):
            raise FatalError(f"{given} has no model called {name}.")
    else:
        files = [file for file in declared if given in (file.name, *file.aliases)]
    if files:
        return [Served(name or file.name, str(file.path), file) for file in files]
    source = as_hub_id(given) or given
    return [Served(served_name(source, name), source)]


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
        raise FatalError(f"This needs {missing[0]}; install it with: {install_line(extra)}")
