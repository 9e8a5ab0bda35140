"""/metrics, /healthz and /readyz, on a thread of their own so that they answer while the event loop is stuck."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, start_wsgi_server

from tideturn.agents.monitoring.metrics import WorkerCollector
from tideturn.agents.monitoring.status import StageStatus
from tideturn.errors import TideturnError

_CHECKS = {"/healthz": StageStatus.why_unhealthy, "/readyz": StageStatus.why_unready}


@contextmanager
def serving(stages: Sequence[StageStatus], host: str, port: int) -> Iterator[None]:
    registry = CollectorRegistry()
    registry.register(WorkerCollector(stages))
    ProcessCollector(registry=registry)
    try:
        server, _ = start_wsgi_server(port, host, registry)
    except OSError as error:
        raise TideturnError(f"cannot serve metrics on {host}:{port}: {error.strerror}") from None
    metrics: Any = server.get_app()

    def answer(request: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        if request["PATH_INFO"] == "/metrics":
            return list(metrics(request, start_response))
        check = _CHECKS.get(request["PATH_INFO"])
        lines = [reason for stage in stages for reason in check(stage)] if check else ["/metrics /healthz /readyz"]
        status = "404 Not Found" if not check else "503 Service Unavailable" if lines else "200 OK"
        start_response(status, [("Content-Type", "text/plain; charset=utf-8")])
        return [f"{line}\n".encode() for line in lines or ["ok"]]

    server.set_app(answer)
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
