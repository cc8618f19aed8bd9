"""Ends a text at a stop string, without ever letting out the first part of one."""


class StopFilter:
    def __init__(self, stops: list[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.matched: str | None = None

    def push(self, text: str) -> str:
        """The text that is now known not to be part of a stop string."""
        text = self._held + text
        # The one that ends first wins, so the result does not depend on how the text was split into tokens.
        if matches := [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            (_, start, self.matched), self._held = min(matches), ""
            return text[:start]
        safe = min((start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of `text` that could grow into `stop` begins."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
