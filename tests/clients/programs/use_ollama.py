"""Ollama's Python client, against the address that it is given."""

import asyncio
import math
import sys

import ollama
from pydantic import BaseModel

host, picture = sys.argv[1:]
client, greedy = ollama.Client(host), {"temperature": 0, "num_predict": 40}
question = [{"role": "user", "content": "What is the capital of France?"}]

listed = {model.model: model for model in client.list().models}
assert listed["smol:latest"].details.parameter_size == "134.5M"
assert {model.model for model in client.ps().models} == set(listed)
shown = client.show("smol:latest")
assert (shown.modelinfo["llama.embedding_length"], "completion" in shown.capabilities) == (576, True)

reply = client.chat("smol", question, options=greedy, keep_alive="-1s")
assert "Paris" in reply.message.content
assert reply.total_duration > reply.eval_duration > 0
pieces = list(client.chat("smol", question, options=greedy, stream=True))
assert "".join(piece.message.content for piece in pieces) == reply.message.content
assert client.generate("smol", question[0]["content"], options=greedy).response == reply.message.content
assert asyncio.run(ollama.AsyncClient(host).chat("smol", question, options=greedy)).message == reply.message
assert [client.generate("smol", keep_alive=keep).done_reason for keep in (60, 0)] == ["load", "unload"]


class City(BaseModel, extra="forbid"):
    name: str


assert City.model_validate_json(
    client.chat("smol", question, format=City.model_json_schema(), options=greedy).message.content
)


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


# The parrot says what stands in the last «quotes».
messages = [
    {"role": "user", "content": '«Easy.</think><tool_call>{"name": "add", "arguments": {"a": 2, "b": 3}}</tool_call>»'}
]
called = client.chat("parrot", messages, tools=[add], think=True).message
[call] = called.tool_calls
assert (called.thinking, call.function.name) == ("Easy.", "add")
messages += [called, {"role": "tool", "tool_name": "add", "content": f"«It is {add(**call.function.arguments)}»"}]
assert client.chat("parrot", messages, tools=[add], think=False).message.content == "It is 5"

blind, seeing = (client.generate("llava", "What?", images=images, options=greedy) for images in ([], [picture]))
assert seeing.prompt_eval_count > blind.prompt_eval_count

vectors = client.embed("minilm", ["A cat", "word " * 1000]).embeddings
assert [(len(vector), round(math.hypot(*vector), 4)) for vector in vectors] == [(384, 1)] * 2
assert math.dist(client.embeddings("minilm", "A cat").embedding, vectors[0]) < 1e-3
assert client.pull("smol").status == "success"

for fail, status, words in [
    (lambda: client.chat("absent", question), 404, "model 'absent' not found"),
    (lambda: list(client.chat("smol", question, think=True, stream=True)), 400, "does not support thinking"),
    (lambda: client.pull("absent"), 400, "hf.co/OWNER/NAME"),
]:
    try:
        fail()
    except ollama.ResponseError as error:
        refusal = (error.status_code, words in error.error)
    else:
        refusal = None
    assert refusal == (status, True), words
