import sys

import requests
from fastchat.conversation import get_conv_template
from fastchat.serve import gradio_web_server as web

models, _ = web.get_model_list(sys.argv[1], None, False)
assert models == ["smol"]
address = requests.post(f"{sys.argv[1]}/get_worker_address", json={"model": "smol"}).json()["address"]
conv = get_conv_template("qwen-7b-chat")
conv.append_message(conv.roles[0], "What is the capital of France?")
conv.append_message(conv.roles[1], None)
*_, last = web.model_worker_stream_iter(conv, "smol", address, conv.get_prompt(), 0, 1, 1, 30, [])
assert last["error_code"] == 0
assert "Paris" in last["text"]
