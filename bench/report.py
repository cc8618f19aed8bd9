"""How figures are printed: a median, with the spread of the rounds around it."""

import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Iterable
from pathlib import Path


def summary(values: list[float]) -> str:
    middle = statistics.median(values)
    digits = 0 if middle >= 100 else 1 if middle >= 10 else 2
    return f"{middle:.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def ratio(ours: list[float], theirs: list[float]) -> str:
    return f"{statistics.median(ours) / statistics.median(theirs):.2f}x"


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    print(f"\n{table(header, rows)}", flush=True)


def print_progress(text: str) -> None:
    """Apart from the tables, so that a run that is cut short still leaves its figures."""
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)


def print_hardware() -> None:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    name = found[1] if (found := re.search(r"model name\s*: (.*)", text)) else platform.processor()
    features = [feature for feature in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if f" {feature}" in text]
    print(f"{os.cpu_count()} cores of {name} ({', '.join(features)})", flush=True)
