"""Compaction of a conversation in Responses: the model writes a summary, which the client keeps in an item."""

import base64

from api.http.images import stand_in

INSTRUCTION = (
    "This conversation is about to be replaced by a summary, which you will continue from. Write that summary now. "
    "Say what was asked, what has been done and found, and what is left to do. Keep the names, paths and values "
    "that you will need. Reply with the summary alone."
)
HEADING = "A summary of the conversation so far:\n"
_PREFIX = "baton1:"


def pack(summary: str) -> str:
    """An item's `encrypted_content`. The client has seen all that it sums up, so it is only encoded."""
    return _PREFIX + base64.b64encode(summary.encode()).decode()


def unpack(content: str) -> str:
    """As the model is to read it."""
    if content.startswith(_PREFIX):
        try:
            return HEADING + base64.b64decode(content[len(_PREFIX) :]).decode()
        except ValueError:
            return stand_in("A summary", "It is damaged")
    return stand_in("A summary", "Another server encrypted it")
