from typing import Literal

from pydantic import BaseModel

from tests.worker.support import data_url, noise, saved


class Trip(BaseModel):
    city: Literal["Oslo", "Lima"]
    is_return: bool


TRIP = Trip.model_json_schema() | {"additionalProperties": False}
# Reasoning, then text, then two calls.
EVERYTHING = (
    "«<think>\nTwo trips.\n</think>\n\nBooking them.\n"
    '<tool_call>\n{"name": "book", "arguments": {"city": "Oslo", "is_return": true}}\n</tool_call>\n'
    '<tool_call>\n{"name": "book", "arguments": {"city": "Lima", "is_return": false}}\n</tool_call>»'
)
TRIPS = [{"city": "Oslo", "is_return": True}, {"city": "Lima", "is_return": False}]
IMAGE = data_url(saved(noise(40, 40)))


def user(content):
    return [{"role": "user", "content": content}]
