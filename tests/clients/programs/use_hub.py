import json
import sys

from huggingface_hub import InferenceClient

client = InferenceClient(base_url=f"{sys.argv[1]}/v1", api_key="none")
schema = {
    "type": "object",
    "properties": {"code": {"const": "x7"}},
    "required": ["code"],
    "additionalProperties": False,
}
for wanted in (
    {"type": "json", "value": schema},
    {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
):
    reply = client.chat_completion([{"role": "user", "content": "Hi"}], model="smol", response_format=wanted)
    assert json.loads(reply.choices[0].message.content) == {"code": "x7"}
