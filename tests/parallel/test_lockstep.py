"""Process 0 serves and process 1 follows: two real processes on loopback."""

import json
import re

import pytest

import jspec
from tests.parallel import lockstep_process
from tests.parallel.lockstep_process import IDLE_SECONDS, SEEDED
from tests.parallel.test_hosts import two_processes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "drafter"), [("tensor", "none"), pytest.param("data", "ngram", marks=pytest.mark.exhaustive)]
)
def test_requests_come_and_go_and_the_processes_stay_in_step(chat_model, mesh, drafter):
    with two_processes(chat_model, mesh, drafter, program=[lockstep_process.__file__]) as both:
        outputs = [process.communicate() for process in both]
    assert [process.returncode for process in both] == [0, 0], outputs
    leader, follower = (json.loads(re.search("seen (.*)", out)[1]) for out, _ in outputs)

    expected = [result.tokens for result in jspec.LLM(chat_model).generate(["Hi", "Why?"], **SEEDED)]
    assert leader["joined_a_running_batch"]
    assert leader["joined"] == expected
    assert leader["after_idling"] == expected
    assert leader["endings"] == ["cancelled", "length"]
    assert leader["tokens"] == follower["tokens"]

    empty, too_cold, no_json, misread = leader["refusals"]
    assert empty == "ValueError: prompt 0: it is empty"
    assert too_cold.startswith("ValueError: temperature=-1")
    assert no_json.startswith("ValueError: several processes take only")
    assert misread.startswith("OutOfStep: the processes read this request differently")

    assert leader["idle_seconds"] < IDLE_SECONDS / 10
    assert leader["keys"] == 1
    assert leader["closed_on"] == "cancelled"
    assert leader["after_closing"] == "OutOfStep: the server has closed"
