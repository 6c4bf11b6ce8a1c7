"""What the commands say of a GPU, on a stand-in for the card."""

import json

import pytest

# Waits until the supervisor has recorded the card as it is now.
SAMPLED = """
import glob, json

def sampled(optimizer, *sizes):
    def is_recorded():
        lines = open(glob.glob(os.environ["ELBOWROOM_HOME"] + "/runs/*/*.jsonl")[0]).read().split("\\n")[:-1]
        records, (free, total) = list(map(json.loads, lines)), torch.cuda.mem_get_info()
        has_steps = any(record.get("is_between_steps") and record["step"] > 3 for record in records)
        return has_steps and any(record.get("used_bytes") == total - free for record in records)

    while not is_recorded():
        step(optimizer, *sizes, seconds=0.02)
"""
OFF = ("--gpu-overflow", "off")


@pytest.mark.parametrize(
    ("pattern", "source", "words"),
    [
        ("peak", "sampled(o, 2000); step(o, 2000, 2200)", "after step"),
        ("neighbour", "neighbour(1500); sampled(o, 2000); step(o, 2000, 800)", "other processes held 1.6 GB"),
    ],
)
def test_the_verdict_names_what_was_seen(card, elbowroom, pattern, source, words):
    card.run(f"{SAMPLED}o = warmed_up(2000); {source}", *OFF, status=1)
    verdict = elbowroom.verdict()
    assert (verdict["cause"], verdict["pattern"]) == ("gpu-memory", pattern)
    assert words in verdict["summary"] and len(verdict["fixes"]) <= 3


def test_growth_is_warned_of_before_it_kills(card, elbowroom):
    source = """
        optimizer, kept = warmed_up(200), []
        while True:
            kept.append(Tensor(10))
            step(optimizer, 200, seconds=0.016)
    """
    job = card.run(source, *OFF, status=1)
    assert -1 < job.stderr.find("grows by 10 MB a step") < job.stderr.index("Traceback")
    assert elbowroom.verdict()["pattern"] == "growth"


def test_a_job_that_never_fitted_is_told_why_it_got_its_error(card, elbowroom):
    card.run("step(torch.optim.Optimizer(), 2000, 2200)", status=1)
    verdict = elbowroom.verdict()
    assert verdict["pattern"] is None and "a few steady steps" in verdict["evidence"][1]


def test_every_view_shows_a_rescue(card, elbowroom, tmp_path):
    card.run(f"{SAMPLED}o = warmed_up(3000); sampled(o, 3000); step(o, 3000, 1200)")
    status = elbowroom("status", elbowroom.journal().start["run"]).stdout
    assert "GPU 0" in status and "478 MB more overflowed to host RAM" in status
    assert "rescued from a shortage of GPU memory" in elbowroom("explain").stdout
    elbowroom("report", "-o", tmp_path / "page.html")
    assert "GPU 0" in (tmp_path / "page.html").read_text()

    from elbowroom.forecast.memory_needs import gpu_need

    need = gpu_need(elbowroom.journal(), None, 3600)
    assert (need.fits, need.need_bytes >> 20, need.available_bytes >> 20) == (False, 4456, 4000)


def test_check_shows_the_card_and_its_users(card, elbowroom):
    card.set(neighbour_mib=1000)
    assert "3.1 GB of 4.2 GB free (Stand-in); in use by 1 process" in elbowroom("check", env=card.env).stdout
    (found,) = json.loads(elbowroom("check", "--json", env=card.env).stdout)["gpus"]
    assert (found["free_bytes"], found["users"]) == (3000 << 20, [{"pid": 1, "bytes": 1000 << 20}])


@pytest.mark.parametrize("value", ["", "lots", "-1", "on"])
def test_a_size_that_is_none_is_refused(elbowroom, value):
    job = elbowroom("run", f"--gpu-overflow={value}", "--", "true")
    assert job.returncode == 2 and "--gpu-overflow takes a size" in job.stderr
