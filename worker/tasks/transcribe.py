"""transcribe"""

from typing import Any

TASKS: dict[Any, Any] = {}
