"""What must hold before a worker is started for a model."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from shared.errors import FatalError, install_line
from shared.models.definitions import Definition
from shared.models.files import is_model_file, read_model_file, scan_models_dir
from shared.models.spec import ModelSpec, absolute, as_hub_id
from shared.redis.names import MODEL_NAME, MODEL_NAME_RULE
from shared.settings import WorkerSettings

_WORKER_PACKAGES = ["torch", "transformers", "psutil", "PIL", "llguidance"]
_PACKAGES = {"worker": _WORKER_PACKAGES, "all": [*_WORKER_PACKAGES, "filelock"]}
OF_ONE_MODEL = ("lora", "aliases", "revision", "engine_url")


@dataclass(frozen=True)
class Served:
    """A model as a command line names it."""

    given: str
    # From its file, or else with nothing but its name and its source.
    spec: ModelSpec
    has_file: bool = False

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def portable(self) -> ModelSpec:
        return self.spec.model_copy(update={"source": absolute(self.spec.source)})

    @property
    def is_a_bare_name(self) -> bool:
        return not self.has_file and "/" not in absolute(self.given)

    def definition_in(self, definitions: dict[str, Definition]) -> Definition | None:
        """The one that it stands for: by its name or an alias, or as the same model under the same name."""
        namesake = definitions.get(self.name)
        if self.has_file:
            return namesake if namesake and namesake.revision == Definition.of(self.spec).revision else None
        if namesake and namesake.spec.source == self.portable.source:
            return namesake
        named = (one for one in definitions.values() if self.given in (one.name, *one.spec.aliases))
        return None if Path(self.given).exists() else next(named, None)


def find_models(given: list[str], settings: WorkerSettings) -> list[Served]:
    folder = settings.models_dir if not all(map(_is_file, given)) else None
    declared, problems = scan_models_dir(folder) if folder else ([], {})
    return [served for one in given for served in _find(one, settings.name, declared, problems)]


def _is_file(given: str) -> bool:
    return is_model_file(Path(given))


def _find(given: str, name: str | None, declared: list[ModelSpec], problems: dict[Path, str]) -> list[Served]:
    if _is_file(given):
        if not (files := read_model_file(Path(given).expanduser())):
            raise FatalError(f"{given} holds no model.")
        if name and len(files) > 1 and not (files := [file for file in files if file.name == name]):
            raise FatalError(f"{given} has no model called {name}.")
    else:
        files = [file for file in declared if given in (file.name, *file.aliases)]
    if files:
        return [Served(str(file.path), file.model_copy(update={"name": name or file.name}), True) for file in files]
    if problems and "/" not in absolute(given):  # It may be the model of the file that cannot be read.
        raise FatalError(next((text for file, text in problems.items() if file.stem == given), min(problems.values())))
    source = as_hub_id(given) or given
    return [Served(source, ModelSpec(name=served_name(source, name), source=source))]


def served_name(source: str, name: str | None) -> str:
    """A model is served under the given name, else its hub id, else its file's or folder's name."""
    path = Path(source).expanduser()
    is_local = path.exists() or source.startswith((".", "/", "~"))
    name = name or (path.absolute().name if is_local else source)
    if not MODEL_NAME.fullmatch(name):
        raise FatalError(f"{name!r} cannot be a model's name, which must be {MODEL_NAME_RULE}; give a --name.")
    return name


def require_packages(extra: str) -> None:
    if missing := [package for package in _PACKAGES[extra] if not find_spec(package)]:
        raise FatalError(f"This needs {missing[0]}; install it with: {install_line(extra)}")
