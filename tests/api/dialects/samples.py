import base64
import io
import json
from typing import Literal

import pypdf
from pydantic import BaseModel
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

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


def call_of(name, arguments):
    """What makes `parrot` call a tool."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def pdf(*pages, password=None):
    """Each page is a line of text, or the bytes of its drawing commands."""
    writer = pypdf.PdfWriter()
    font = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}
    font = DictionaryObject({NameObject(key): NameObject(value) for key, value in font.items()})
    for text in pages:
        page, drawing = writer.add_blank_page(200, 200), DecodedStreamObject()
        drawing.set_data(text if isinstance(text, bytes) else f"BT /F 12 Tf 10 100 Td ({text}) Tj ET".encode())
        page[NameObject("/Resources")] = DictionaryObject(
            {NameObject("/Font"): DictionaryObject({NameObject("/F"): font})}
        )
        page.replace_contents(drawing.flate_encode())
    if password is not None:
        writer.encrypt(password, "owner")
    writer.write(file := io.BytesIO())
    return file.getvalue()


def encoded(content):
    return base64.b64encode(content).decode()
