from pallas_kernels.timing import race, take_turns


def test_contenders_work_in_turns():
    order = []

    def laps(name):
        for lap in range(2):
            order.append(name)
            yield lap

    assert take_turns({name: laps(name) for name in "ab"}) == {"a": (0, 1), "b": (0, 1)}
    assert order == list("abab")


def test_a_race_gives_each_ones_median():
    assert race({"stalls": iter([9, 1, 2]).__next__, "steady": lambda: 3}, 3) == {"stalls": 2, "steady": 3}
    assert race({}) == {}
