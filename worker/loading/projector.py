"""Finds the `mmproj` file that gives a GGUF model vision. This goes by names, and reads no file."""

import re
import shlex
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path, PurePath

from shared.errors import FatalError
from shared.settings import WorkerSettings

# The words of a file's name that do not say which model it is.
_FORM = re.compile(
    r"(?<![a-z0-9])((ud-|i1-)?[it]?q\d(_[a-z0-9]{1,3})*|b?fp?(16|32)|mxfp4(_moe)?|\d{5}-of-\d{5}"
    r"|mmproj|imatrix|model|text|ggml|gguf)(?![a-z0-9])"
)
_PRECISIONS = ("f16", "bf16", "q8_0", "f32")


def projector_for(file: Path, settings: WorkerSettings) -> Path | None:
    """The one that a worker uses: none with --no-vision, or the one that --llama-arguments names, or else its own."""
    if not settings.vision or "--no-mmproj" in _llama_arguments(settings):
        return None
    return named_projector(settings) or projector_of(file)


def named_projector(settings: WorkerSettings) -> Path | None:
    named = [Path(value) for flag, value in pairwise(_llama_arguments(settings)) if flag in ("--mmproj", "-mm")]
    if named and not named[-1].is_file():
        raise FatalError(f"There is no file {named[-1]}, which --mmproj names.")
    return named[-1] if named else None


def projector_of(file: Path) -> Path | None:
    folder = file.absolute().parent
    found = (one for place in _places(folder) for one in Path(place).glob("*.gguf") if one.is_file())
    chosen = choose_projector(folder / file.name, found)
    return Path(chosen) if chosen else None


def choose_projector(model: PurePath, files: Iterable[PurePath]) -> PurePath | None:
    """One that is named for the model. Any other will do only if the model's folder holds no other model, since people
    keep many in one folder."""
    ggufs = [file for file in files if file.parent in _places(model.parent)]
    projectors, own = [file for file in ggufs if is_projector(file.name)], _subject(model.name)
    named = [file for file in projectors if (subject := _subject(file.name)) and subject in own]
    is_alone = all(is_projector(file.name) or _subject(file.name) in (own, "") for file in ggufs)
    return min(named or (projectors if is_alone else []), key=_rank, default=None)


def is_projector(name: str) -> bool:
    return "mmproj" in name.lower()


def _llama_arguments(settings: WorkerSettings) -> list[str]:
    try:
        return shlex.split(settings.llama_arguments or "")
    except ValueError as error:
        raise FatalError(f"--llama-arguments cannot be split into words: {str(error).lower()}.") from None


def _places(folder: PurePath) -> list[PurePath]:
    """Publishers put a split model in a folder such as Q8_0/, and its projector above that."""
    is_for_one_form = not _subject(folder.name) and re.search(r"\d", folder.name)
    return [folder, folder.parent] if is_for_one_form else [folder]


def _subject(name: str) -> str:
    return re.sub(r"[\W_]", "", _FORM.sub("", name.lower()))


def _rank(file: PurePath) -> tuple[int, int, str]:
    """The fullest name first, and then the usual precision."""
    words = re.split(r"[-.]", file.name.lower())
    precision = next((rank for rank, word in enumerate(_PRECISIONS) if word in words), len(_PRECISIONS))
    return -len(_subject(file.name)), precision, str(file)
