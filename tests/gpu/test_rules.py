"""The rescue's decisions, and the verdict's, on figures alone."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elbowroom.diagnosis.gpu import find_growth
from elbowroom.injob.gpu_rules import GRAIN, Outlived, Pace, Shortages, Steadiness, whole_grains
from elbowroom.limits.memory import MemoryReading
from elbowroom.supervisor.monitors.gpu_share import default_share_bytes
from elbowroom.units import GIB


def test_an_error_that_the_job_catches_starts_the_count_again():
    steadiness = Steadiness()
    answers = [steadiness.step(100, errors) for errors in (0, 0, 0, 1, 1, 1, 1)]
    assert answers == [False] * 6 + [True]


def steps_until_error(aided_s, *, age_s=0.0, wait_s=None):
    pace = Pace()
    pace.wait_s = wait_s
    pace.step(1.0, 1, is_aided=False)
    for number, seconds in enumerate(aided_s, 1):
        pace.step(seconds, 1, is_aided=True)
        age_s += seconds
        if pace.is_too_slow(age_s):
            return number
    return None


def test_slow_steps_are_borne_for_a_minute_or_a_tenth_of_the_run():
    assert steps_until_error([11] * 100) == 9
    assert steps_until_error([11] * 1000, age_s=36_000) == 407
    assert steps_until_error([11] * 1000, age_s=36_000, wait_s=25) == 5
    assert steps_until_error([11] * 1000, wait_s=float("inf")) is None


def test_neither_a_long_evaluation_nor_a_bearable_pace_is_too_slow():
    assert steps_until_error([3000, 1, 1, 1] * 50) is None
    assert steps_until_error([1.9] * 10_000) is None


def test_spikes_far_apart_never_last_and_one_large_spike_does_not_set_the_size():
    shortages = Shortages()
    assert not any(shortages.lasting_bytes(step, 100, False) for step in range(0, 1000, 20))
    assert [shortages.lasting_bytes(*short, False) for short in ((2000, 7000), (2001, 100), (2002, 120))] == [0, 0, 100]


def test_a_tensor_that_each_step_makes_anew_is_not_taken_for_a_leak():
    weights, logits, leaked = [(0, 64), (64, 64)], (5000, 900), [(200, 64), (300, 64)]
    outlived = Outlived([*weights, (9000, 900)])
    assert outlived.scan([*weights, logits, leaked[0]], 1) == []
    assert outlived.scan([*weights, logits, *leaked], 1) == leaked[:1]
    assert outlived.scan([*weights, logits, leaked[1]], 1) == leaked[1:]


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(1, 12))))
def test_the_ranges_are_the_whole_grains_that_blocks_cover(quarters):
    ranges = whole_grains([(at * GRAIN // 4, size * GRAIN // 4) for at, size in quarters])
    covered = {quarter for at, size in quarters for quarter in range(at, at + size)}
    wanted = [grain * GRAIN for grain in range(20) if covered >= set(range(4 * grain, 4 * grain + 4))]
    assert [address for start, end in ranges for address in range(start, end, GRAIN)] == wanted


def test_the_share_counts_what_the_cgroup_does_not_and_leaves_out_swap():
    def share(limit, used, host_free, held, has_limit):
        reading = MemoryReading(limit * GIB, used * GIB, 0, 0, 50 * GIB, 0, host_free * GIB)
        return default_share_bytes(reading, held * GIB, has_limit=has_limit) / GIB

    assert share(40, 10, 500, 0, True) == share(40, 10, 480, 20, True) == 26
    assert share(100, 10, 90, 0, False) == share(100, 30, 70, 20, False) == 82
    assert share(40, 10, 14, 0, True) == 10 and share(40, 39, 500, 0, True) == 0


@pytest.mark.parametrize(
    ("level", "rate"),
    [
        (lambda step: 1000 + 5 * step, 5),
        (lambda step: 1000 + 5 * step + 4000 * (step % 7 == 0), 5),
        (lambda step: 1000, None),
        (lambda step: 1000 + 500 * (step > 60), None),
        (lambda step: 1000 + 5 * min(step, 50), None),
        (lambda step: 1000 + 5 * (step % 10), None),
    ],
)
def test_growth_is_a_climb_throughout(level, rate):
    reports = [
        {"t": step, "step": step, "allocated_bytes": level(step), "is_between_steps": True} for step in range(99)
    ]
    growth = find_growth(reports)
    assert (growth and growth.bytes_a_step) == rate
