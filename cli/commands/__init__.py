# Each is also a module here, with a function run(settings, arguments). cli/arguments.py has what it takes.
COMMANDS = {
    "up": "Run Redis, a gateway and workers on this machine.",
    "api": "Run a gateway.",
    "worker": "Run a worker for one model.",
    "node": "Start and stop workers on this machine, for the defined models.",
    "models": "Add, list, change or remove the models of a running fleet.",
    "status": "Show each model's queue and workers.",
    "chat": "Talk to a model in the terminal.",
    "drain": "Ask a worker to hand over its jobs and stop.",
    "keys": "Add, list, edit, rotate or revoke API keys.",
    "usage": "Show requests and tokens by day, key, model or end user.",
    "backup": "Save the models, keys, usage, files and batches to a file.",
    "restore": "Load such a file into a Redis.",
    "batch-worker": "Run the batches of the Batch API.",
    "doctor": "Check Redis, the device, the compiler and the memory.",
    "pull": "Download a model, so that a worker can start without the hub.",
}
