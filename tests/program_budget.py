"""`--program-budget N` fails a run that compiles more than N large programs, which is where its time goes."""

from collections import Counter

import pytest

# The engine's programs, `decode`, `score`, and a step of training.
LARGE = {
    f"jit({name})"
    for name in (
        "prefill",
        "large_prefill",
        "rounds",
        "plain_rounds",
        "decode_and_report",
        "_in_chunks",
        "_in_trees",
        "_gradients",
    )
}


class ProgramBudget:
    def __init__(self, config):
        self.config, self.counts = config, Counter()

    def pytest_collection_finish(self):
        import jax

        jax.monitoring.register_event_duration_secs_listener(self._listen)

    def _listen(self, event, seconds, fun_name=None, **details):
        if event.endswith("backend_compile_duration") and fun_name in LARGE:
            self.counts[fun_name] += 1

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node):
        self.counts.update(getattr(node, "workeroutput", {}).get("programs", {}))

    def pytest_sessionfinish(self, session):
        if hasattr(self.config, "workeroutput"):
            self.config.workeroutput["programs"] = dict(self.counts)
        elif not 0 < self.counts.total() <= self.config.option.program_budget:  # 0 would mean that none was seen
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        budget = self.config.option.program_budget
        terminalreporter.write_line(f"Compiled {self.counts.total()} large programs of {budget}: {dict(self.counts)}")
