from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elbowroom.forecast.alarms import Alarms
from elbowroom.forecast.history import History
from elbowroom.forecast.projection import project
from elbowroom.forecast.rates import steady_rate
from elbowroom.forecast.wording import causes, headline
from forecast.simulation import BEGAN, GB, Scenario, random_scenario, replay, simulate, warnings_of


def said(scenario):
    """For each warning: how many saves were done, and how many more it said would fit."""
    return [(found.trend.main.done, found.saves_left) for found in warnings_of(scenario)]


def disk(at, free, run, mount="/cache", **more):
    return {
        "k": "disk",
        "t": BEGAN + at,
        "mount": mount,
        "total_bytes": 100 * GB,
        "free_bytes": free,
        "run_bytes": run,
    } | more


def test_a_known_length_is_warned_about_once_at_the_third_save():
    (found,) = warnings_of(Scenario(room=16.5, saves=23, length="trainer"))
    assert found.trend.main.done == 3
    assert headline(found, has_quota=False) == (
        "room for 13 more checkpoints: /data fills in about 2h 20m; the run needs 6.5 GB more"
    )
    assert causes(found, str) == "14 GB free; /data/out/model.*.pt takes 1.0 GB every 10m"


@pytest.mark.parametrize("length", ["trainer", "slurm"])
def test_a_run_that_is_known_to_fit_is_left_alone(length):
    assert said(Scenario(room=12.5, saves=10, length=length)) == []


def test_a_run_that_fits_exactly_is_left_alone_and_one_save_more_is_not():
    assert said(Scenario(room=10.1, saves=10, length="trainer")) == []
    assert said(Scenario(room=10.1, saves=11, length="trainer")) == [(3, 7)]


def test_an_unknown_length_waits_for_twenty_saves_and_a_tenth():
    assert said(Scenario(room=50.5)) == [(30, 20)]
    assert said(Scenario(room=22.5)) == [(6, 16)]
    assert said(Scenario(room=100, neighbour_jump=(2, 85.5))) == [(10, 4)]


@pytest.mark.parametrize("length", [None, "slurm"])
def test_a_rotation_is_waited_for_while_five_saves_of_notice_are_left(length):
    assert said(Scenario(room=8.5, keep=3, length=length)) == said(Scenario(room=10.5, keep=5, length=length)) == []
    assert [said(Scenario(room=room, length=length)) for room in (7.5, 8.5, 9.5)] == [[(3, 4)], [(4, 4)], [(5, 4)]]


def test_a_next_save_that_will_not_fit_is_said_at_any_time():
    assert said(Scenario(room=1.5)) == [(1, 0)]
    assert said(Scenario(room=500, neighbour_jump=(5, 495.5))) == [(4, 0)]


def test_a_far_time_limit_gives_rotation_time_to_show():
    assert said(Scenario(room=60.5, length="slurm", keep=5)) == []
    assert said(Scenario(room=60.5, length="slurm")) == [(6, 54)]


@pytest.mark.parametrize(
    "style",
    [
        {"room": 3.2, "keep": 2},
        {"room": 2.2, "keep": 2, "deletes_first": True},
        {"room": 6.5, "keep": 5, "length": "trainer"},
        {"room": 1.2, "overwrite": "in place"},
        {"room": 2.2, "overwrite": "staged"},
        {"room": 5, "keep": 1, "best": 1, "cache": 1, "neighbour_noise": 0.1},
    ],
    ids=str,
)
def test_rotation_that_has_levelled_off_is_left_alone(style):
    assert simulate(Scenario(**style)).failed_save is None
    assert [done for done, _ in said(Scenario(**style)) if done > 2 or "deletes_first" not in style] == []


@pytest.mark.parametrize(
    "style",
    [
        {"room": 5.5, "keep": 5, "length": "trainer"},
        {"room": 12.5, "keep": 2, "keep_every": 4},
        {"room": 30, "growth": 0.01},
        {"room": 20, "logs": 0.3},
        {"room": 20, "neighbour_rate": 0.2},
        {"room": 99, "files": 10, "inodes": 125},
    ],
    ids=str,
)
def test_the_failing_save_is_foreseen(style):
    done, left = said(Scenario(**style))[0]
    assert left > 0
    assert abs(done + left + 1 - simulate(Scenario(**style)).failed_save) <= 1


def test_inodes_are_named():
    (found,) = warnings_of(Scenario(room=99, files=10, inodes=125, saves=20, length="trainer"))
    assert "/data runs out of inodes" in headline(found, has_quota=False)
    assert (found.short, found.short_bytes) == (75, None)


def test_it_warns_again_only_when_things_get_much_worse():
    assert said(Scenario(room=20.5, neighbour_jump=(9, 2))) == [(6, 14)]
    assert said(Scenario(room=20.5, neighbour_jump=(9, 8))) == [(6, 14), (8, 4)]


def test_it_warns_afresh_after_a_clean_up():
    assert said(Scenario(room=10.5, neighbour_jump=(9, -40))) == [(6, 4), (30, 20)]


def test_a_hold_has_said_it_all():
    records = simulate(Scenario(room=10.5)).records
    at = next(index for index, record in enumerate(records) if record["k"] == "save")
    hold = {"k": "hold", "t": records[at]["t"], "mount": "/data"}
    assert not any(due for _, due in replay([*records[:at], hold, *records[at:]]))


def test_steady_growth_in_a_cache_is_foreseen_and_a_finished_download_is_not():
    growing = [disk(second, 100 * GB - second * GB // 10, second * GB // 10) for second in range(0, 900, 5)]
    (found,) = [found for _, due in replay(growing) for found in due]
    assert found.trend.now + found.seconds_left == pytest.approx(BEGAN + 1000, abs=1)
    stopped = [*growing[:50], *(growing[50] | {"t": BEGAN + second} for second in range(250, 900, 5))]
    assert not any(due for _, due in replay(stopped))
    assert project(History(stopped))[0].seconds_left is None


def test_a_quota_counts_when_the_disk_has_room():
    records = [disk(s, 90 * GB, s * 10**6, quota_free_bytes=GB - s * 10**6) for s in range(0, 501, 5)]
    assert project(History(records))[0].seconds_left == pytest.approx(500, abs=1)
    assert History(records).mounts["/cache"].has_quota


def test_one_jump_is_no_rate_and_two_are():
    assert steady_rate([(0, 0), (1, 0), (2, 50), (3, 50), (4, 50)]) == 0
    assert steady_rate([(0, 0), (1, 50), (2, 50), (3, 100), (4, 100), (5, 100)]) == 20


def test_a_long_run_takes_bounded_memory():
    alarms = Alarms()
    for record in simulate(Scenario(room=9, saves=3000, keep=2)).records:
        alarms.add(record)
    mount = alarms.history.mounts["/data"]
    assert len(mount.levels["disk"].samples) <= 256
    assert all(len(series.saves) + len(series.dropped) < 300 for series in mount.series.values())


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.sampled_from([None, 1, 3]), st.floats(0, 1), st.randoms(use_true_random=False))
def test_a_journal_that_is_cut_or_thinned_gives_sane_figures(seed, keep, cut, rng):
    records = simulate(replace(random_scenario(seed, keep=keep), saves=12)).records
    for found in project(History([record for record in records[: int(len(records) * cut)] if rng.random() < 0.8])):
        assert all(
            figure is None or figure >= 0 for figure in (found.saves_left, found.seconds_left, found.short_bytes)
        )
