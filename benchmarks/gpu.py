"""What the GPU rescue costs, against a bare run with room. Needs torch and an idle NVIDIA card of 24 GB or more.

    python benchmarks/gpu.py [STEPS]

The job is a transformer of 370 million parameters that takes 14 GiB. The run with one long batch makes STEPS steps,
by default 1,000; the others make as many as their pace takes to settle. Jobs run one after the other, so a ratio is
also given against the same job's own first steps, which had room.
"""

import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "scripts"))
from gpu_check import EXPANDABLE, TROUBLE_STEP, Job, Neighbour, run_in_turn


def job(flags=None, env=None, is_crowded=False, **arguments):
    return Job("train", {"depth": 24, **arguments}, env or {}, flags, is_crowded, limit_s=1800)


def main(steps):
    after_trouble, settled = slice(TROUBLE_STEP, None), slice(-40, None)
    rows = [
        ("bare, with room", job(steps=70), after_trouble, ""),
        ("guarded, with room", job((), steps=70), after_trouble, "1.005x"),
        ("bare, with room, again", job(steps=70), after_trouble, ""),
        (f"{steps:,} steps, one 1.5 times as long", job((), None, True, steps=steps, long=1.5), after_trouble, "1.01x"),
        ("a leak of 64 MiB a step", job((), None, True, steps=100, leak_mib=64), settled, "1.2x"),
        ("  with expandable segments", job((), EXPANDABLE, True, steps=100, leak_mib=64), settled, ""),
        ("short by 7% at every step", job((), None, True, steps=70, short=0.07), settled, "1.4x"),
        ("  with expandable segments", job((), EXPANDABLE, True, steps=70, short=0.07), settled, ""),
        ("bare, gradient checkpointing", job(steps=20, way="checkpointing"), after_trouble, ""),
        ("bare, save_on_cpu", job(steps=14, way="save_on_cpu"), after_trouble, ""),
    ]
    neighbour, roomy_s = Neighbour(), None
    print(f"one {neighbour.card}")
    ended = run_in_turn([row[1] for row in rows], neighbour, started_ahead=len(rows))
    for (title, _, counted, target), each in zip(rows, ended, strict=True):
        if each.status:
            sys.exit(f"{title} failed:\n{each.stderr}")
        seconds = each.result["seconds"]
        step_s = statistics.mean(seconds[counted])
        roomy_s = roomy_s or step_s
        own = step_s / statistics.median(seconds[5:TROUBLE_STEP])
        host = f"; {each.host_bytes / 1e9:.1f} GB on the host" if each.is_crowded else ""
        print(f"{title}: {1000 * step_s:.1f} ms a step, {step_s / roomy_s:.3f}x ({own:.3f}x its own){host}", end="")
        print(f"; target {target}" if target else "", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
