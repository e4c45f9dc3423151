from jspec.engine.engine import Engine
from jspec.engine.sequence import Status, demand_of
from tests.engine.stand_in import StandIn
from tests.engine.test_host import BIASED, assert_solo, finish, steps, submitted


def test_a_newcomer_takes_a_ready_program_with_room_for_all_and_waits_for_no_smaller_one():
    engine = Engine(device := StandIn(pages=64))
    running = submitted(engine, new=200, streamed=True)
    steps(engine, 3)
    fullest = demand_of(submitted(Engine(StandIn()), **BIASED))
    device.prepare(device.sizes_for(fullest, 4), lambda: None)
    device.is_slow = lambda sizes: True

    [newcomer] = submitted(engine, [4], new=200)
    steps(engine, 8)
    assert newcomer.status is running[0].status is Status.DECODING
    assert not device.compiling
    finish(engine)
    assert_solo(*running, newcomer)
