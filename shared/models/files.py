"""Finds and reads model files."""

from pathlib import Path

from shared.errors import FatalError
from shared.models.localai.importer import import_spec
from shared.models.spec import ModelSpec, read_spec
from shared.models.yaml_entries import Entry, read_entries

SUFFIXES = (".yaml", ".yml")
MAX_FILE_BYTES = 2**20


def read_models_dir(folder: Path) -> list[ModelSpec]:
    if not folder.is_dir():
        raise FatalError(f"--models-dir is {folder}, which is not a folder.")
    files = sorted(file for file in folder.iterdir() if is_model_file(file) and not file.name.startswith("."))
    models = [model for file in files for model in read_model_file(file)]
    owners: dict[str, Path] = {}
    for model in models:
        for name in (model.name, *model.aliases):
            if name in owners:
                raise FatalError(f"{model.path} and {owners[name]} both have a model called {name}.")
            owners[name] = model.path
    return models


def is_model_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def read_model_file(path: Path) -> list[ModelSpec]:
    """One model, a list of them, or several documents."""
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise FatalError(f"{path} is over the limit of {MAX_FILE_BYTES} bytes for a model file.")
    return [model for entry in read_entries(path) if (model := _read(entry))]


def _read(entry: Entry) -> ModelSpec | None:
    if not isinstance(entry.data, dict):
        raise FatalError(f"{entry.place()}: a model must be a mapping of keys to values.")
    if "baton" in entry.data:
        return read_spec(entry)
    if (spec := import_spec(entry)) and "defaults" in entry.data:
        spec.notes.append(f"{entry.place('defaults')}: it is read only in a file that begins with `baton: 1`.")
    return spec
