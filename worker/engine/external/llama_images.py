"""A prompt with images, as llama-server takes it."""

from dataclasses import dataclass
from typing import Any

# Marks an image's place. Older servers take this very text, and newer ones make up a marker of their own at start.
PLACEHOLDER = "<__media__>"


@dataclass(frozen=True)
class ImagePrompt:
    text: str
    # In base64, one for each placeholder.
    files: list[str]

    def as_json(self, marker: str, continuation: str = "") -> dict[str, Any]:
        return {"prompt_string": self.text.replace(PLACEHOLDER, marker) + continuation, "multimodal_data": self.files}
