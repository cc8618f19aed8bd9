"""An OTLP receiver on loopback, for the tests and the benchmark of tracing."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span


class Collector(ExitStack):
    def __init__(self, protocol: str = "http/protobuf") -> None:
        super().__init__()
        # As they came, so that a benchmark spends no time on reading them.
        self.exports: list[bytes] = []
        port = self._serve_grpc() if protocol == "grpc" else self._serve_http()
        self.environment = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        }

    @property
    def spans(self) -> list[Span]:
        requests = map(ExportTraceServiceRequest.FromString, list(self.exports))
        scopes = (scope for request in requests for one in request.resource_spans for scope in one.scope_spans)
        return [span for scope in scopes for span in scope.spans]

    def _serve_http(self) -> int:
        exports = self.exports

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                body, is_traces = self.rfile.read(int(self.headers["content-length"])), self.path == "/v1/traces"
                if is_traces:
                    exports.append(body)
                self.send_response(200 if is_traces else 404)
                self.send_header("content-length", "0")
                self.end_headers()

            def log_message(self, *_: Any) -> None:
                pass

        server = self.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        self.callback(server.shutdown)
        return server.server_port

    def _serve_grpc(self) -> int:
        import grpc

        def export(body: bytes, _: object) -> bytes:
            self.exports.append(body)
            return b""

        methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
        service = grpc.method_handlers_generic_handler("opentelemetry.proto.collector.trace.v1.TraceService", methods)
        server = grpc.server(self.enter_context(ThreadPoolExecutor(1)), [service])
        port: int = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self.callback(lambda: server.stop(None).wait())
        return port
