"""Prometheus metrics, under the names that dashboards for vLLM read."""

from collections.abc import Sequence

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from jspec.engine.engine import Engine
from jspec.result import Result

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)


class Metrics:
    """An answer is counted when it ends."""

    def __init__(self, engine: Engine, model_name: str) -> None:
        self._registry = CollectorRegistry()
        self._model_name = model_name
        prometheus_client.ProcessCollector(registry=self._registry)
        self._gauge("num_requests_running", "Answers that have a row").set_function(lambda: engine.running)
        self._gauge("num_requests_waiting", "Answers that wait for a row").set_function(lambda: engine.waiting)

        self._prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts, for each answer")
        self._generation_tokens = self._counter("generation_tokens", "Tokens generated")
        self._cache_queries = self._counter("prefix_cache_queries", "Tokens of prompts looked for in the cache")
        self._cache_hits = self._counter("prefix_cache_hits", "Tokens of prompts found in the cache")
        self._finished = self._counter_by("finished_reason", "request_success", "Answers that have ended")

        self._drafts = self._counter("spec_decode_num_drafts", "Rounds of a row in which a draft was verified")
        self._draft_tokens = self._counter("spec_decode_num_draft_tokens", "Draft tokens verified")
        self._accepted = self._counter("spec_decode_num_accepted_tokens", "Draft tokens accepted")
        self._accepted_at = self._counter_by(
            "position", "spec_decode_num_accepted_tokens_per_pos", "Draft tokens accepted, by their depth from 0"
        )

        self._latency = self._histogram("e2e_request_latency_seconds", "From a request's arrival to an answer's end")
        self.first_token = self._histogram("time_to_first_token_seconds", "From a stream's arrival to its first token")

    def exposition(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def count(self, result: Result, seconds: float) -> None:
        stats = result.stats
        reason = "abort" if result.finish_reason == "cancelled" else result.finish_reason
        self._finished.labels(self._model_name, reason).inc()
        self._latency.observe(seconds)
        self._prompt_tokens.inc(stats.prompt_tokens)
        self._generation_tokens.inc(len(result.tokens))
        self._cache_queries.inc(stats.prompt_tokens)
        self._cache_hits.inc(stats.cached_tokens)
        if not stats.lossy:
            self._count_drafts(stats.verified, stats.accepted)

    def _count_drafts(self, verified: Sequence[int], accepted: Sequence[int]) -> None:
        self._drafts.inc(sum(size > 0 for size in verified))
        self._draft_tokens.inc(sum(verified))
        self._accepted.inc(sum(accepted))
        for position in range(max(accepted, default=0)):
            self._accepted_at.labels(self._model_name, position).inc(sum(count > position for count in accepted))

    def _counter_by(self, label: str, name: str, description: str) -> Counter:
        return Counter(f"vllm:{name}", description, ["model_name", label], registry=self._registry)

    def _counter(self, name: str, description: str) -> Counter:
        return Counter(f"vllm:{name}", description, ["model_name"], registry=self._registry).labels(self._model_name)

    def _gauge(self, name: str, description: str) -> Gauge:
        return Gauge(f"vllm:{name}", description, ["model_name"], registry=self._registry).labels(self._model_name)

    def _histogram(self, name: str, description: str) -> Histogram:
        histogram = Histogram(f"vllm:{name}", description, ["model_name"], registry=self._registry, buckets=SECONDS)
        return histogram.labels(self._model_name)
