"""Energy for one call, from a counter that moves in steps as a GPU's does."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qbench.backends.torch.decode import energy

IDLE_WATTS, BUSY_WATTS, TICK = 70, 500, 0.1


class Board:
    """It was idle until `started`, and has been busy since."""

    def __init__(self, started, seconds):
        self.time = self.started = started
        self.seconds = seconds

    def work(self):
        self.time += self.seconds

    def joules(self):
        counted = self.time // TICK * TICK
        return IDLE_WATTS * min(counted, self.started) + BUSY_WATTS * max(0, counted - self.started)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.floats(0, 50), st.floats(0.001, 8))
def test_it_is_the_busy_power_times_the_time_of_a_call(started, seconds):
    board = Board(started, seconds)
    assert energy.measure(board.joules, board.work, lambda: board.time) == pytest.approx(BUSY_WATTS * seconds, rel=0.05)


@pytest.mark.parametrize("reading", [None, 12.0])
def test_a_counter_that_is_missing_or_stands_still_gives_no_figure(reading):
    board = Board(0, 0.5)
    assert energy.measure(lambda: reading, board.work, lambda: board.time) is None
