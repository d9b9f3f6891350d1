"""What Prometheus scrapes. No label takes its value from a client."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

from tsubu_runtime.pipeline import Output

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self, pending: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        Gauge("tsubu_pending_pictures", "Pictures waiting or running.", registry=registry).set_function(pending)
        self.model = Info("tsubu_model", "The weights, back end and precision that serve.", registry=registry)
        self.requests = Counter("tsubu_requests", "Requests for pictures.", ["endpoint", "status"], registry=registry)
        self.upload_bytes = Gauge("tsubu_upload_bytes", "Held by uploads that are not decoded yet.", registry=registry)
        self.request_seconds = Histogram(
            "tsubu_request_seconds", "Time to answer with pictures.", buckets=_SECONDS, registry=registry
        )
        self.queue_seconds = Histogram(
            "tsubu_queue_seconds", "Time that a request waited for the engine.", buckets=_SECONDS, registry=registry
        )
        self._batch_size = Histogram(
            "tsubu_batch_size", "Pictures in a batch.", buckets=(1, 2, 4, 8, 16, 32, 64), registry=registry
        )
        self._stage_seconds = Counter("tsubu_stage_seconds", "Engine time, by stage.", ["stage"], registry=registry)

    def record_batch(self, output: Output) -> None:
        self._batch_size.observe(len(output.jobs))
        for stage, seconds in output.timings.items():
            self._stage_seconds.labels(stage).inc(seconds)

    def record_request(self, endpoint: str, status: int, seconds: float) -> None:
        self.requests.labels(endpoint, status).inc()
        if status == 200:
            self.request_seconds.observe(seconds)
