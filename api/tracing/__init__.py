"""OpenTelemetry traces, if the standard OTEL_* variables ask for them. Only then is spans.py imported."""

import logging
import os
from typing import TYPE_CHECKING

from shared.errors import brief, install_line

if TYPE_CHECKING:
    from api.tracing.spans import Tracer

logger = logging.getLogger(__name__)


def tracer_from_environment() -> "Tracer | None":
    """A cluster may set these variables for every program, so a fault in them is logged and stops nothing."""
    exporters = {name.strip() for name in _variable("TRACES_EXPORTER").split(",")} - {""}
    if not exporters and (_variable("EXPORTER_OTLP_TRACES_ENDPOINT") or _variable("EXPORTER_OTLP_ENDPOINT")):
        exporters = {"otlp"}
    if not exporters or "none" in exporters or _variable("SDK_DISABLED") == "true":
        return None
    protocol = _variable("EXPORTER_OTLP_TRACES_PROTOCOL") or _variable("EXPORTER_OTLP_PROTOCOL") or "http/protobuf"
    try:
        from api.tracing.spans import Tracer

        tracer = Tracer(sorted(exporters), protocol)
    except ImportError:
        logger.warning("No traces are sent, though OTEL_* variables ask for them. Run: %s", install_line("otel"))
    except ValueError as error:
        logger.warning("No traces are sent: %s.", brief(error))
    else:
        logger.info("Sending traces to %s.", " and ".join(sorted(exporters)))
        return tracer
    return None


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()
