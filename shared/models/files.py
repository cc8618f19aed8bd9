"""Finds and reads model files."""

from collections.abc import Collection
from pathlib import Path

from shared.errors import FatalError, brief
from shared.models.localai.importer import import_spec
from shared.models.localai.media import UnreadableError
from shared.models.spec import ModelSpec, read_spec
from shared.models.yaml_entries import Entry, read_entries

SUFFIXES = (".yaml", ".yml")
MAX_FILE_BYTES = 2**20


def scan_models_dir(folder: Path, first: Collection[Path] = ()) -> tuple[list[ModelSpec], dict[Path, str]]:
    """The models of the sound files, and what is wrong with each other file. The `first` files keep a name that two
    want, and may not be empty."""
    if not folder.is_dir():
        raise FatalError(f"--models-dir is {folder}, which is not a folder.")
    try:
        files = [file for file in folder.iterdir() if is_model_file(file) and not file.name.startswith(".")]
    except OSError as error:
        raise FatalError(f"--models-dir is {folder}, which cannot be read: {error.strerror}.") from None
    models: list[ModelSpec] = []
    problems: dict[Path, str] = {}
    owners: dict[str, Path] = {}
    for file in sorted(files, key=lambda file: (file not in first, file)):
        try:
            if not (found := read_model_file(file)) and file in first:
                raise FatalError(f"{file} holds no model. To remove its models, delete it.")
            owners = _with_names(owners, found)
            models += found
        except FatalError as error:
            problems[file] = str(error)
        except Exception as error:  # Whatever one file holds, the others must be read.
            problems[file] = f"{file} cannot be read: {brief(error)}."
    return models, problems


def _with_names(owners: dict[str, Path], models: list[ModelSpec]) -> dict[str, Path]:
    owners = dict(owners)
    for model in models:
        for name in (model.name, *model.aliases):
            if name in owners:
                raise FatalError(f"{model.path} and {owners[name]} both have a model called {name}.")
            owners[name] = model.path
    return owners


def is_model_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def read_model_file(path: Path) -> list[ModelSpec]:
    """One model, a list of them, or several documents."""
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise FatalError(f"{path} is over the limit of {MAX_FILE_BYTES} bytes for a model file.")
    models: list[ModelSpec] = []
    unreadable = []
    for entry in read_entries(path):
        try:
            models += filter(None, [_read(entry)])
        except UnreadableError as error:  # It must not keep the file's other models from being served.
            unreadable.append(error)
    if unreadable and not models:
        raise unreadable[0]
    if unreadable:
        models[0].notes += map(str, unreadable)
    return models


def _read(entry: Entry) -> ModelSpec | None:
    if not isinstance(entry.data, dict):
        raise FatalError(f"{entry.place()}: a model must be a mapping of keys to values.")
    if "baton" in entry.data:
        return read_spec(entry)
    if (spec := import_spec(entry)) and "defaults" in entry.data:
        spec.notes.append(f"{entry.place('defaults')}: it is read only in a file that begins with `baton: 1`.")
    return spec
