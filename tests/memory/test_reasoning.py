"""Trends and verdicts for runs that are too long to make for real."""

import math
import re
import time
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from elbowroom.diagnosis.memory import explain_memory
from elbowroom.diagnosis.memory.patterns import LoaderLoad, describe_split
from elbowroom.journal.reader import Journal
from elbowroom.supervisor.memory.trend import steady_rise
from elbowroom.supervisor.memory.warnings import MemoryWarnings
from elbowroom.units import parse_size

GB, HOUR = 10**9, 3600


def sampled(level):
    return [(t, int(level(t) * GB)) for t in range(0, 10 * HOUR, 150)]


def test_a_leak_is_seen_under_an_epochs_sawtooth():
    rate = steady_rise(sampled(lambda t: 10 + t / HOUR + 3 * (t % 1800) / 1800))
    assert rate * HOUR == pytest.approx(GB, rel=0.1)


@pytest.mark.parametrize(
    "level",
    [
        lambda t: 30,
        lambda t: 10 + 20 * (t % 1800) / 1800,  # epochs
        lambda t: 30 - 20 * math.exp(-t / (4 * HOUR)),  # a cache that is levelling off
        lambda t: min(30, 10 + 3 * t / HOUR),  # one that has
        lambda t: 10 + t / HOUR / 100 + 20 * (t > 7 * HOUR),  # a second model is loaded
    ],
)
def test_healthy_shapes_are_no_trend(level):
    assert steady_rise(sampled(level)) is None


@pytest.mark.parametrize(
    ("ends_in_s", "is_warned"), [("loading", False), (None, True), (10 * HOUR, True), (5, False)], ids=str
)
def test_a_trend_is_warned_of_only_if_training_would_meet_the_limit(ends_in_s, is_warned):
    run = MagicMock()
    warnings = MemoryWarnings(
        run, SimpleNamespace(has_moved=False, is_catching=lambda reading: False, what_happens_next=str)
    )
    if ends_in_s != "loading":
        warnings.on_record({"k": "progress", "ends_at": ends_in_s and time.time() + ends_in_s})
    for second in range(290):  # to 90% of the limit
        used = second * GB // 10
        reading = SimpleNamespace(used_bytes=used, limit_bytes=32 * GB, headroom_bytes=32 * GB - used)
        warnings.poll(reading, SimpleNamespace(can_back_off=False), time.monotonic() + second)
    assert run.say.called == is_warned


def sizes_in(text):
    return [parse_size(size) for size in re.findall(r"[\d.]+ [kMG]?B", text)]


@pytest.mark.parametrize("used", [400, 470, 900])
def test_a_split_adds_up(used):
    parts = {"main": 300, "workers": 124, "queued": 0, "shared": 6, "other": 15, "used": used}
    total, *shares = sizes_in(describe_split({"workers": 2} | {f"{k}_bytes": n * 10**6 for k, n in parts.items()}))
    assert sum(shares) == total


def test_a_loaders_need_adds_up():
    batch, queue, making, total = sizes_in(str(LoaderLoad(2, 2, None, 1600, 1_700_000, 1)))
    assert queue == 5 * batch and total == pytest.approx(queue + 2 * making, rel=0.01)


def journal(*more, main=lambda t: 4, queued=0, kills=0, platform="linux"):
    """Ten hours under a limit of 32 GB."""
    records = [{"t": 0, "k": "start", "node": "gpu3", "rank": 2}, {"t": 0, "k": "limits", "platform": platform}]
    for t, size in sampled(main):
        used = size + queued * GB
        parts = dict.fromkeys(("workers", "shared", "other", "copied", "lifted"), 0)
        parts |= {"used": used, "main": size, "queued": queued * GB, "backlog": queued * GB}
        records.append({"t": t, "k": "processes", "workers": 0} | {f"{name}_bytes": n for name, n in parts.items()})
        sizes = {"limit_bytes": 32 * GB, "used_bytes": used, "peak_bytes": used, "headroom_bytes": 32 * GB - used}
        records.append({"t": t, "k": "memory", "kind": "cgroup-v2", "oom_kills": kills} | sizes)
    return Journal(sorted([*records, *more], key=lambda record: record["t"]))


def kill(victim, pid=None, at=10 * HOUR, counter="cgroup"):
    return {"t": at, "k": "oom_kill", "count": 1, "victim": victim, "pid": pid, "counter": counter}


def end(code=None, signal=None):
    return {"t": 10 * HOUR, "k": "exit", "code": code, "signal": signal}


def crash(cause, at):
    read = {"cause": cause, "confidence": "certain", "summary": "", "evidence": [], "fixes": [], "also_possible": []}
    return {"t": at, "k": "exception", "pid": 5, "rank": None, "verdict": read}


def loader(rank):
    sizes = {"batch_bytes": GB // 2, "making_bytes": GB, "held_s": 0, "active": True}
    return {
        "t": 9,
        "k": "loader",
        "id": rank,
        "rank": rank,
        "workers": 4,
        "prefetch_factor": 8,
        "batch_size": 64,
    } | sizes


def steps(total=None, since=0):
    """One every ten seconds."""
    times = range(since, 10 * HOUR, 600)
    return [{"t": t, "k": "progress", "step": (t - since) // 10, "total_steps": total} for t in times]


def test_a_slow_leak_on_a_large_job_is_growth():
    ending = kill("job", 1), end(signal="SIGKILL")
    run = journal(*steps(36000), *ending, main=lambda t: 29 + 0.3 * t / HOUR, platform="slurm")
    verdict = explain_memory(run, live=False)
    assert (verdict.pattern, verdict.node, verdict.rank) == ("growth", "gpu3", 2)
    assert "--mem=62G" in verdict.fixes[0]  # 59 GB after a hundred hours, and a tenth to spare
    assert "833 kB a step" in verdict.fixes[1]


def test_the_steps_of_a_plain_loop_on_a_gpu_count_too():
    reports = [each | {"k": "gpu_job", "pid": 5} for each in steps()]
    assert killed(ending_in(lambda t: 2 + 3 * t / HOUR, reports)).pattern == "growth"


def test_a_cache_that_levelled_off_is_not_called_a_leak():
    run = journal(*steps(), kill("job", 1), end(signal="SIGKILL"), main=lambda t: min(25, 5 + 5 * t / HOUR))
    assert explain_memory(run, live=False).pattern == "peak"


def killed(run):
    return explain_memory(run, live=False)


def ending_in(main, progress=None, **later):
    """`later` gives a field of the splits from the time."""
    run = journal(*(steps() if progress is None else progress), kill("job", 1), end(signal="SIGKILL"), main=main)
    for split in run.all("processes"):
        split |= {name: int(value(split["t"])) for name, value in later.items()}
    return run


def test_a_save_on_top_of_a_leak_is_growth_and_by_itself_a_peak():
    def save(t):
        return 4 * (t > 10 * HOUR - 200)

    assert killed(ending_in(lambda t: 7 + 2 * t / HOUR + save(t))).pattern == "growth"
    peak = killed(ending_in(lambda t: 26 + save(t)))
    assert (peak.pattern, "from 26 GB to 32 GB" in peak.evidence[-1]) == ("peak", True)


def test_a_fast_leak_straight_after_the_imports_is_no_peak():
    run = ending_in(lambda t: 1 + t / HOUR + 21 * max(0, t / HOUR - 9), steps(since=9 * HOUR - 600))
    assert killed(Journal([record | {"t": record["t"] / 3600} for record in run.records])).pattern == "growth"


@pytest.mark.parametrize("distortion", [{"main_bytes": 0}, {"workers_bytes": 90 * GB, "copied_bytes": 90 * GB}])
def test_a_split_that_caught_the_victim_dying_is_passed_over(distortion):
    run = ending_in(lambda t: 2 + 3 * t / HOUR)
    run.last("processes").update(distortion)
    assert killed(run).pattern == "growth"


def test_a_leak_that_began_late_is_growth_with_its_pace():
    verdict = killed(ending_in(lambda t: 16 + 8 * max(0, t / HOUR - 8)))
    assert verdict.pattern == "growth" and "22 MB a step" in verdict.fixes[0] and "suggests" in verdict.summary


@pytest.mark.parametrize("progress", [[], steps()[:1], [each | {"step": 1} for each in steps()]])
def test_a_rise_without_many_steps_is_no_leak_and_the_size_comes_first(progress):
    verdict = killed(ending_in(lambda t: 2 + 3 * t / HOUR, progress))
    assert verdict.pattern is None and "leak" not in str(verdict)
    assert "60 GiB" in verdict.fixes[0] and "a guess" in verdict.fixes[0]


def test_the_size_allows_for_an_allocation_that_was_still_being_filled():
    def is_filling(t):
        return t > 10 * HOUR - 200

    run = ending_in(lambda t: 20 + 8 * is_filling(t), allocated_bytes=lambda t: (22 + 90 * is_filling(t)) * GB)
    verdict = killed(run)
    assert verdict.pattern == "peak" and "114 GiB" in verdict.fixes[0]  # 110 GB, and a tenth to spare


def test_the_limit_is_the_jobs_even_if_it_left_its_cgroup_as_it_died():
    run = ending_in(lambda t: 30)
    machine = run.last("memory") | {"t": 10 * HOUR + 0.1, "kind": "host", "limit_bytes": 500 * GB}
    assert "the job's memory limit is 32 GB" in killed(Journal([*run.records, machine])).evidence


def test_a_job_that_was_ended_at_its_limit_may_have_been_crawling():
    assert killed(journal(end(signal="SIGTERM"), main=lambda t: 29)) is None
    verdict = killed(journal(end(signal="SIGTERM"), main=lambda t: 31.9 if t >= 8 * HOUR else 20))
    assert (verdict.cause, verdict.also_possible) == ("none", ["memory"]) and "after 2h at its" in verdict.summary


def test_the_settings_that_fit_allow_for_every_rank():
    verdict = explain_memory(journal(loader(0), loader(1), kill("worker", 7), end(1), queued=27), live=False)
    assert "4 workers x prefetch_factor 8 x batches of 500 MB" in verdict.evidence[-1]
    assert "for 2 ranks that is 37 GB in all" in verdict.evidence[-1]
    # 2 x ((4 x 4 + 1) x 0.5 GB + 4 x 0.5 GB) = 21 GB, of the 24.8 GB that 90% of the limit leaves.
    assert verdict.fixes[0].startswith("use num_workers=4 and prefetch_factor=4, which need 21 GB")


@pytest.mark.parametrize(("grew_at", "is_growing"), [(10 * HOUR - 8, True), (HOUR, False)])
def test_batches_that_grew_shortly_before_the_kill_may_double(grew_at, is_growing):
    began = loader(0) | {"t": grew_at - 1, "batch_bytes": GB // 4}
    grown = loader(0) | {"t": grew_at}
    verdict = explain_memory(journal(began, grown, kill("worker", 7), end(1), queued=27), live=False)
    assert ("the fixes allow for 1.0 GB each" in verdict.evidence[-1]) == is_growing


def test_a_workers_kill_explains_a_job_that_hung_for_hours():
    killed = kill("worker", 7, at=2 * HOUR)
    verdict = explain_memory(journal(killed, end(signal="SIGTERM"), kills=1), live=False)
    assert (verdict.cause, verdict.confidence) == ("memory", "certain")
    assert "8h before the job ended" in verdict.evidence[0]
    assert explain_memory(journal(killed, kills=1), live=True).cause == "memory"


@pytest.mark.parametrize("victim", [None, "process", "worker"])
def test_a_strangers_kill_hours_ago_explains_nothing(victim):
    assert explain_memory(journal(kill(victim, at=HOUR), end(1), kills=1), live=False) is None


def test_a_gpu_error_is_not_taken_for_an_old_kill_and_a_kills_aftermath_not_for_the_gpu():
    gpu = crash("gpu-memory", 10 * HOUR - 1)
    assert explain_memory(journal(kill("worker", 7, at=HOUR), gpu, end(1)), live=False).cause == "gpu-memory"
    assert explain_memory(journal(kill("worker", 7, at=10 * HOUR - 5), gpu, end(1)), live=False).cause == "memory"


def test_a_record_that_stops_says_nothing_unless_it_is_dead_and_near_the_limit():
    assert explain_memory(journal(), live=False) is None
    assert explain_memory(journal(main=lambda t: 31), live=True) is None
    assert explain_memory(journal(main=lambda t: 31), live=False).confidence == "likely"


def test_a_kernel_without_a_counter_gives_only_a_guess():
    assert explain_memory(journal(end(137), kills=None), live=False) is None
    assert explain_memory(journal(end(137), kills=None, main=lambda t: 31), live=False).confidence == "likely"


def test_a_journal_cut_off_anywhere_can_be_explained():
    records = journal(loader(0), kill("job", 1, at=700), crash("memory", 400), queued=27).records[:20]
    causes = [getattr(explain_memory(Journal(records[:n]), live=False), "cause", None) for n in range(21)]
    assert (causes[0], causes[-1]) == (None, "memory")
