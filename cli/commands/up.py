"""`baton up`"""

import argparse
import signal
import socket
import sys
import time
from collections.abc import Callable
from functools import partial

from api.http.listening import listen
from cli.connection import UnreachableError, with_link
from cli.flags import as_environment, flag_of, variable_of
from cli.models import Served, find_models, require_packages
from cli.scaler import Scaler
from cli.supervisor import Child, Supervisor
from cli.welcome import reachable, welcome
from shared.errors import FatalError
from shared.queue.fleet import survey_model
from shared.redis.link import Link
from shared.redis.names import ModelKeys
from shared.settings import DEFAULT_MODEL, UpSettings

# -P keeps the current folder off the path, where a user's own api.py or worker/ would shadow ours.
_BATON = [sys.executable, "-P", "-m", "cli"]
_OF_ONE_MODEL = ("lora", "aliases", "revision", "engine_url")


def run(settings: UpSettings, arguments: argparse.Namespace) -> None:
    require_packages("all")
    from cli.embedded_redis import REDIS_ENVIRONMENT, EmbeddedRedis  # It needs the packages just checked for.

    kept, on_demand = _choose_models(arguments.models, settings)
    with listen(settings.host, settings.port) as listener:  # Fails now, not after a download, if the port is taken.
        settings.port = listener.getsockname()[1]
    redis = None if "redis_url" in settings.model_fields_set else EmbeddedRedis(settings.data_dir, settings.redis_port)

    supervisor, scaler = Supervisor(), Scaler(settings, {})

    def tend_until(condition: Callable[[], bool]) -> bool:
        while not supervisor.stop_requests and not condition():
            supervisor.tend()
            scaler.tend()
            time.sleep(0.05)
        return not supervisor.stop_requests

    try:
        if redis:
            settings.redis_url = redis.url
            hint = f" Its log is {redis.log_file}."
            supervisor.start(Child("Redis server", redis.command, REDIS_ENVIRONMENT, hint=hint, on_error=redis.recover))
            if not tend_until(lambda: _answers(redis.url)):
                return
        else:
            _answers(settings.redis_url)  # Refuses an unsuitable server. One that is down may start later.
        scaler = _start_fleet(supervisor, settings, kept, on_demand)
        if tend_until(lambda: _is_ready(settings, [model.name for model in kept], supervisor)):
            # Not before, so that it takes no time from the loading of the models.
            supervisor.start(
                Child("batch worker", [*_BATON, "batch-worker"], as_environment(settings), is_optional=True)
            )
            client = redis.client_command if redis else "redis-cli -u $BATON_REDIS_URL"
            print(welcome(settings, (kept + on_demand)[0].name, client, is_embedded=bool(redis)), flush=True)
        tend_until(lambda: False)
    finally:
        supervisor.stop()


def _choose_models(given: list[str], settings: UpSettings) -> tuple[list[Served], list[Served]]:
    """Those that stay loaded, and those of --models-dir that start when they are asked for."""
    given = given or ([] if settings.models_dir else [DEFAULT_MODEL])
    kept = find_models(given, settings) if given else []
    on_demand = [model for model in find_models([], settings) if model.name not in (one.name for one in kept)]
    if not (names := [model.name for model in kept + on_demand]):
        raise FatalError(f"{settings.models_dir} holds no model file; each is NAME.yaml.")
    if len(set(names)) < len(names):
        raise FatalError(f"Two models would share the name {max(names, key=names.count)}; use --workers for copies.")
    if len(names) > 1 and (own := [name for name in _OF_ONE_MODEL if getattr(settings, name)]):
        raise FatalError(f"{flag_of(own[0])} belongs to one model, and {len(names)} were given.")
    return kept, on_demand


def _shares(settings: UpSettings, num_kept: int, num_on_demand: int) -> dict[str, float]:
    """Each worker would otherwise size itself as if it were alone. Models that come and go seldom work at the same
    moment, so they share the memory but not the cores."""
    from worker.loading.hardware import available_cores

    num_loaded = (num_kept + min(num_on_demand, settings.max_models)) * settings.workers
    memory = {
        name: getattr(settings, name) / num_loaded for name in ("cpu_memory_utilization", "gpu_memory_utilization")
    }
    return memory | {"threads": max(available_cores() // (max(num_kept, 1) * settings.workers), 1)}


def _start_fleet(supervisor: Supervisor, settings: UpSettings, kept: list[Served], on_demand: list[Served]) -> Scaler:
    environment, shares = as_environment(settings), _shares(settings, len(kept), len(on_demand))

    def worker(model: Served) -> Child:
        own = {
            variable_of(name): str(share)
            for name, share in shares.items()
            if not (model.spec and name in model.spec.worker)
        }
        return Child(
            f"worker for {model.name}",
            [*_BATON, "worker", "--", model.given],
            own | environment | {variable_of("name"): model.name},
            # The gateway stops first and ends its replies, so a worker need not wait for its own.
            signal.SIGINT,
            newest_dead_letter=partial(_newest_dead_letter, settings.redis_url, model.name),
            is_optional=model in on_demand,
            is_wanted=model in kept,
        )

    workers = {model.name: [worker(model) for _ in range(settings.workers)] for model in kept + on_demand}
    supervisor.start(*(child for own in workers.values() for child in own))
    supervisor.start(Child("gateway", [*_BATON, "api"], environment, stop_timeout=settings.shutdown_grace + 3))
    return Scaler(settings, {model.name: workers[model.name] for model in on_demand})


def _newest_dead_letter(url: str, model: str) -> object:
    """A job that kills workers does so three times. Two such jobs are no crash loop, and must not end the fleet."""
    try:
        return with_link(url, lambda link: link.call("XREVRANGE", ModelKeys(model).dead, "+", "-", "COUNT", 1)) or None
    except FatalError:
        return None


def _answers(url: str) -> bool:
    async def check(link: Link) -> None:
        await link.call("PING")
        await link.check_scripts()

    try:
        with_link(url, check)
    except UnreachableError:
        return False
    return True


def _is_ready(settings: UpSettings, names: list[str], supervisor: Supervisor) -> bool:
    async def has_ready_workers(link: Link) -> bool:
        for name in names:
            status = await survey_model(link, name)
            # Keys left by the workers of an earlier run do not count.
            own = [worker for worker in (status.workers if status else ()) if worker.pid in supervisor.pids]
            if sum(worker.state == "ready" for worker in own) < settings.workers:
                return False
        return True

    try:
        socket.create_connection((reachable(settings.host), settings.port), timeout=1).close()
        return with_link(settings.redis_url, has_ready_workers)
    except (OSError, UnreachableError):
        return False
