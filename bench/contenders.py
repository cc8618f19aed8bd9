"""Starts Baton and its peers on loopback. Each peer is installed apart, and named by the path of its program."""

import json
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil
import torch

from bench.harness.processes import Process, wait_until
from bench.harness.stack import Stack
from cli.embedded_redis import LOOPBACK, free_port
from worker.loading.hardware import available_cores

NAME = "model"
_CONTEXT = 5120
_HTTP = httpx.Client(timeout=600, limits=httpx.Limits(max_keepalive_connections=0))
# The peers that run on torch are many times slower in bfloat16 where the processor cannot multiply it.
_DTYPE = "bfloat16" if torch.cpu.get_capabilities().get("avx512_bf16") else "float32"


@dataclass(frozen=True)
class Contender:
    process: Process
    url: str
    # What each request must hold for this server to name the model and to ignore the end of the text.
    fields: dict[str, Any]

    @property
    def description(self) -> str:
        """Baton's own words for the engine and the path that it chose, since a slow one fails nothing."""
        return found[0] if (found := re.search(r"Serving .*", self.process.log)) else ""

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Some servers poll while idle, so each is stopped between its turns."""
        self._signal(signal.SIGCONT)
        wait_until(self.answers, timeout=900)
        yield
        self._signal(signal.SIGSTOP)

    def answers(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"the server ended:\n{self.process.log[-3000:]}")
        body = self.fields | {"prompt": "Hello", "max_tokens": 2, "temperature": 0}
        with suppress(httpx.TransportError):
            return _HTTP.post(f"{self.url}/v1/completions", json=body).is_success
        return False

    def _signal(self, number: signal.Signals) -> None:
        if self.process.poll() is not None:
            return
        root = psutil.Process(self.process.pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def baton(stack: Stack, model: Path, **settings: Any) -> Contender:
    port = free_port()
    where: dict[str, Any] = {"port": port, "redis_port": 0, "data_dir": stack.folder / f"data-{port}"}
    process = stack.baton("up", str(model), forked=False, name=NAME, **where, **settings)
    return _contender(process, port)


def llama_cpp(stack: Stack, program: Path, gguf: Path, slots: int, context: int, flags: str) -> Contender:
    """Also ik_llama.cpp. Saving idle slots to main memory is off, since no prompt comes twice."""
    port = free_port()
    options = f"--host {LOOPBACK} --port {port} -np {slots} -c {slots * context} -t {available_cores()} -cram 0 {flags}"
    return _contender(stack.run([str(program), "-m", str(gguf), *options.split()]), port)


def vllm(stack: Stack, program: Path, folder: Path) -> Contender:
    port = free_port()
    environment = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": LOOPBACK,
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
        "VLLM_CPU_OMP_THREADS_BIND": f"0-{available_cores() - 1}",
    }
    options = f"--host {LOOPBACK} --port {port} --served-model-name {NAME} --dtype {_DTYPE} --max-model-len {_CONTEXT}"
    return _contender(stack.run([str(program), "serve", str(folder), *options.split()], environment), port)


def transformers_serve(stack: Stack, program: Path, folder: Path) -> Contender:
    port = free_port()
    options = f"--host {LOOPBACK} --port {port} --continuous-batching --device cpu --dtype {_DTYPE}"
    # Left to itself it takes nearly all the machine's memory, which the other servers need too.
    process = stack.run([str(program), "serve", str(folder), *options.split(), "--cb-max-memory-percent", "0.2"])
    fields = {"model": str(folder), "generation_config": json.dumps({"eos_token_id": -1})}
    return Contender(process, f"http://{LOOPBACK}:{port}", fields)


def _contender(process: Process, port: int) -> Contender:
    return Contender(process, f"http://{LOOPBACK}:{port}", {"model": NAME, "ignore_eos": True})
