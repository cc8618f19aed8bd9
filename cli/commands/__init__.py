# Each is also a module here, with a function run(settings, arguments). cli/arguments.py has what it takes.
COMMANDS = {
    "up": "Run Redis, a gateway and workers on this machine.",
    "api": "Run a gateway.",
    "worker": "Run a worker for one model.",
    "status": "Show each model's queue and workers.",
    "chat": "Talk to a model in the terminal.",
    "drain": "Ask a worker to hand over its jobs and stop.",
    "keys": "Add, list or revoke API keys.",
    "usage": "Show the requests and tokens of each key and model.",
    "batch-worker": "Run the batches of the Batch API.",
    "doctor": "Check Redis, the device, the compiler and the memory.",
    "pull": "Download a model, so that a worker can start without the hub.",
}
