"""draw"""

from typing import Any

TASKS: dict[Any, Any] = {}
