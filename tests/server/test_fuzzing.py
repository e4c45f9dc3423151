"""schemathesis, against the server's own specification."""

import json

import hypothesis
import pytest
import schemathesis
from hypothesis import strategies
from schemathesis.checks import not_a_server_error

from tests.server.serving import HELLO

pytestmark = pytest.mark.slow

JSON = {"Content-Type": "application/json"}
USABLE = {"/v1/chat/completions": {"messages": HELLO}, "/v1/completions": {"prompt": "Hello"}}


def fuzz(served, operation, examples):
    """Returns the statuses."""
    statuses = []
    cases = strategies.one_of(operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode)

    @hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        derandomize=True,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases)
    def check(case):
        response = case.call(base_url=served.url, timeout=120)
        case.validate_response(response, checks=[not_a_server_error])
        statuses.append(response.status_code)
        # Most random bodies end at their first mistake. One field at a time gets through to the engine.
        if operation.path in USABLE and isinstance(case.body, dict):
            for name, value in case.body.items():
                body = USABLE[operation.path] | {"max_tokens": 2, name: value}
                response = served.http.post(operation.path, content=json.dumps(body), headers=JSON)
                assert response.status_code < 500, body
                assert "server_error" not in response.text, body
                statuses.append(response.status_code)

    check()
    return statuses


@pytest.mark.parametrize("examples", [8, pytest.param(100, marks=pytest.mark.exhaustive)])
def test_no_request_gets_a_500(served, examples):
    schema = schemathesis.openapi.from_dict(served.http.get("/openapi.json").json())
    operations = [operation.ok() for operation in schema.get_all_operations()]
    statuses = {operation.path: fuzz(served, operation, examples) for operation in operations}
    assert len(statuses) == 8
    for path in USABLE:
        assert {200, 400} <= set(statuses[path])
