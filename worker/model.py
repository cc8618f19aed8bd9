"""A loaded model: what a worker serves."""

from collections.abc import Callable
from dataclasses import dataclass

from worker.engine.protocol import Engine
from worker.text.profile import TextProfile


@dataclass(frozen=True)
class Model:
    engine: Engine
    text: TextProfile
    # Equal on two workers only if one can continue the other's replies.
    fingerprint: str


# Tells the fleet what loading is doing now.
Report = Callable[[str], None]
Loader = Callable[[Report], Model]
