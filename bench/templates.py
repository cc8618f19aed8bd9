"""Says, for each chat template in a folder, whether the calls and the reasoning that it writes are read back.

python -m bench.templates FOLDER
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bench.harness.checkpoints import byte_tokenizer
from worker.text.probing import Probe, shows_calls
from worker.text.profile import TextProfile
from worker.text.reading_back import reads_calls, reads_thought
from worker.text.templates import jinja_template
from worker.text.tools import with_tools
from worker.text.vocabulary import Vocabulary

# Not those that a worker tries at load, so that a format which passed there can fail here.
_ARGUMENTS = {
    "path": "/tmp/a b.py",
    "code": 'if a < 1:\n    print({"k": [a]})  # 한',
    "version": "3.10",
    "word": "true",
    "limit": 0,
    "is_dry": True,
    "edits": [{"old": "x", "lines": [1, 2]}, {"old": "y", "lines": [3]}],
}
_WORDS = {True: "yes", False: "NO", None: "-"}


class Finding(NamedTuple):
    """None where the template writes no such thing."""

    format: str
    calls: bool | None
    reasoning: bool | None


def profile_of(source: str, special_tokens: Sequence[str] = ()) -> TextProfile:
    """A model that has this template, and a token for each byte."""
    tokenizer = byte_tokenizer()
    tokenizer.bos_token, tokenizer.eos_token = "<s>", "</s>"
    tokenizer.add_tokens(["<s>", "</s>", *special_tokens], special_tokens=True)
    vocabulary, template = Vocabulary(tokenizer.backend_tokenizer), jinja_template(tokenizer, source)
    return TextProfile(vocabulary, template, frozenset({tokenizer.eos_token_id}), template_source=source)


def examine(source: str) -> Finding:
    profile = profile_of(source)
    probe, own = Probe(profile), with_tools(profile).reply_format
    calls = reads_calls(probe, own, _ARGUMENTS) if shows_calls(probe) else None
    return Finding(own.name, calls, reads_thought(probe, own))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the templates, as .jinja files")
    files = sorted(parser.parse_args().folder.glob("*.jinja"))
    if not files:
        parser.error("the folder has no .jinja file")
    findings = [examine(file.read_text(encoding="utf-8")) for file in files]
    print(f"{'template':56}{'format':10}{'calls':7}reasoning")
    for file, found in zip(files, findings, strict=True):
        print(f"{file.stem:56}{found.format:10}{_WORDS[found.calls]:7}{_WORDS[found.reasoning]}")
    for what in ("calls", "reasoning"):
        written = [one for found in findings if (one := getattr(found, what)) is not None]
        print(f"Of {len(files)} templates, {len(written)} write {what}, and {sum(written)} of those read back.")


if __name__ == "__main__":
    main()
