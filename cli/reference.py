"""Writes the settings page from the fields themselves: `python -m cli.reference > docs/settings.md`."""

from cli.flags import flag_of
from shared.settings import (
    BatchSettings,
    ChatSettings,
    GatewaySettings,
    NodeSettings,
    RedisSettings,
    Settings,
    UpSettings,
    WorkerSettings,
)

_INTRODUCTION = """\
# Settings

Each setting is a flag (`--max-batch 8`), an environment variable (`BATON_MAX_BATCH=8`) and a line in a `.env` file in
the current folder, in that order of precedence. A setting that is true or false is also a pair of flags, such as
`--compile` and `--no-compile`.

`baton up` takes the settings of the gateway, the node and the worker as well as its own, and passes them on. Unless
told otherwise, a node divides the cores and the share of memory among its workers.

Baton also reads `CXX` (the C++ compiler), `XDG_CACHE_HOME` (compiled kernels, packed weights and fetched programs go in
`baton/` there) and the hub's own `HF_TOKEN`, `HF_HOME` and `HF_HUB_OFFLINE`.
"""
_SECTIONS: dict[str, type[Settings]] = {
    "Every command but `chat`": RedisSettings,
    "`baton api`": GatewaySettings,
    "`baton batch-worker`, which also takes the limits on bodies and images, and `--response-ttl`": BatchSettings,
    "`baton worker`": WorkerSettings,
    "`baton node`, which also takes those of a worker": NodeSettings,
    "`baton up`": UpSettings,
    "`baton chat`": ChatSettings,
}


def settings_page() -> str:
    lines, listed = [_INTRODUCTION], set[str]()
    for title, settings in _SECTIONS.items():
        lines += [f"## {title}\n", "| Flag | Default | Meaning |", "| --- | --- | --- |"]
        for name, field in settings.model_fields.items():
            if name not in listed:
                default = "" if field.default in (None, []) else f"`{field.default}`"
                lines.append(f"| `{flag_of(name)}` | {default} | {field.description} |")
        listed.update(settings.model_fields)
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(settings_page(), end="")
