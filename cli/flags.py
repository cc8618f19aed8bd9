"""Command-line flags, made from the fields of a settings class."""

import argparse
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from dotenv import dotenv_values
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from shared.errors import FatalError, first_problem
from shared.settings import Settings
from shared.system.text_files import encoding_of

S = TypeVar("S", bound=Settings)

_DOTENV = Path(".env")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable_of(name: str) -> str:
    return f"BATON_{name.upper()}"


def add_flags(parser: argparse.ArgumentParser, settings: type[Settings], only: Collection[str] | None = None) -> None:
    for name, field in settings.model_fields.items():
        if only is not None and name not in only:
            continue
        default = "" if field.default in (None, []) else f" [{field.default}]"
        options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": f"{field.description}{default}"}
        if field.annotation is bool:
            options["action"] = argparse.BooleanOptionalAction
        else:
            options["metavar"] = _placeholder(name, field)
            options["action"] = "append" if get_origin(field.annotation) is list else "store"
        parser.add_argument(flag_of(name), **options)


def read_settings(settings: type[S], arguments: argparse.Namespace) -> S:
    """A flag beats the environment, which beats .env."""
    given = {name: value for name, value in vars(arguments).items() if name in settings.model_fields}
    encoding = encoding_of(_DOTENV) if _DOTENV.is_file() else None
    try:
        return settings(_env_file=_DOTENV, _env_file_encoding=encoding, **given)
    except ValidationError as error:
        (name, *_), problem = first_problem(error)
        source = flag_of(str(name)) if name in given else variable_of(str(name))
        raise FatalError(f"{source} is {error.errors()[0]['input']!r}, but {problem}.") from None


def given_variables() -> set[str]:
    """The names in the environment and in .env."""
    saved = dotenv_values(_DOTENV, encoding=encoding_of(_DOTENV)) if _DOTENV.is_file() else {}
    return {name.upper() for name in (*os.environ, *saved)}


def as_environment(settings: Settings) -> dict[str, str]:
    """For a child process. Unlike flags, this keeps a Redis password out of `ps`."""
    values = settings.model_dump(exclude_none=True, exclude_unset=True).items()
    return {variable_of(name): ",".join(value) if isinstance(value, list) else str(value) for name, value in values}


def _placeholder(name: str, field: FieldInfo) -> str:
    kinds = (field.annotation, *get_args(field.annotation))
    if choices := [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]:
        return "|".join(choices)
    return "N" if int in kinds or float in kinds else name.rpartition("_")[2].upper()
