"""Ends a text at a stop string, without ever letting out the first part of one."""

from bisect import bisect_left


class StopFilter:
    """Its work for each character is about the same, however much of a stop string is being held back."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = tuple(sorted(filter(None, stops)))
        self._held = ""
        self.matched: str | None = None

    def push(self, text: str) -> str:
        """The text that is now known not to be part of a stop string."""
        if not self._stops:
            return text
        text = self._held + text
        # The one that ends first wins, so the result does not depend on how the text was split into tokens.
        for end in range(len(self._held) + 1, len(text) + 1):
            if text.endswith(self._stops, 0, end):
                self.matched = max((stop for stop in self._stops if text.endswith(stop, 0, end)), key=len)
                self._held = ""
                return text[: end - len(self.matched)]
        # A position that fails here is let out, and so is never tried again.
        safe = 0
        while not self._begins_stop(text[safe:]):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)


def start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of `text` that could grow into `stop` begins."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
