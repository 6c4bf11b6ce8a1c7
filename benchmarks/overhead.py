"""What `elbowroom run` costs, beside the bare job and con-duct. Needs torch, con-duct, a C compiler and private mounts.

    python benchmarks/overhead.py [training|writes|programs|startup|idle|resume]...

The contenders take turns, in an order that rotates, so that they meet the same noise. `training` takes ten minutes.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support.cramped import Mounts, enter_private_namespace, fill
from support.holding import HELD
from support.jobs import python

BIN = Path(sys.executable).parent
PREFIXES = {
    "bare": [],
    "elbowroom": [BIN / "elbowroom", "run", "--"],
    "duct": [BIN / "duct", "--clobber", "--output-prefix", "duct/", "--log-level", "NONE"],
}

TRAINING = """
    import sys, time, torch
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(1024, 4096), torch.nn.ReLU(), torch.nn.Linear(4096, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = torch.utils.data.TensorDataset(torch.randn(3200, 1024), torch.randint(10, (3200,)))
    for epoch in range(int(sys.argv[1])):
        began = time.monotonic()
        for inputs, labels in torch.utils.data.DataLoader(data, 32, shuffle=True, num_workers=2):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            time.sleep(0.02)  # the accelerator's share of a step
        torch.save(model.state_dict(), f"model.{epoch}.pt")
    print(time.monotonic() - began)
"""

GUARD = """
    import time
    began = time.perf_counter()
    import elbowroom
    with elbowroom.guard():
        entered = time.perf_counter()
    print(entered - began, time.perf_counter() - entered)
"""

WRITES = r"""
#include <fcntl.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>
int main(void) {
    int fd = open("bytes", O_WRONLY | O_CREAT | O_TRUNC, 0600);
    struct timespec from, to;
    clock_gettime(CLOCK_MONOTONIC, &from);
    for (int i = 0; i < 500000; i++) if (write(fd, "x", 1) != 1) return 1;
    clock_gettime(CLOCK_MONOTONIC, &to);
    printf("%f", (to.tv_sec - from.tv_sec) + (to.tv_nsec - from.tv_nsec) / 1e9);
}
"""


def output_of(command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def wall_time(command):
    began = time.perf_counter()
    output_of(command)
    return time.perf_counter() - began


def in_turns(measure, command, rounds, prefixes=PREFIXES):
    names, results = list(prefixes), {name: [] for name in prefixes}
    for turn in range(rounds):
        for name in names[turn % 3 :] + names[: turn % 3]:
            results[name].append(measure([*prefixes[name], *command]))
    return results


def ratios(results):
    def paired(name):
        return statistics.median(ours / bare for ours, bare in zip(results[name], results["bare"], strict=True))

    return ", ".join(f"{name} {paired(name):.3f}x" for name in results if name != "bare")


def training(mounts):
    epochs = round(58 / float(output_of(python(TRAINING, 2))))
    results = in_turns(wall_time, python(TRAINING, epochs), 3)
    spread = f"{min(results['bare']):.1f} to {max(results['bare']):.1f} s"
    print(f"training job (bare: {spread}): {ratios(results)}; target 1.01x")


def writes(mounts):
    subprocess.run(["cc", "-O2", "-xc", "-", "-o", "writes"], input=WRITES, text=True, check=True)
    results = in_turns(lambda command: float(output_of(command)), ["./writes"], 45)
    each_ns = statistics.median(results["bare"]) / 500_000 * 1e9
    print(f"1-byte writes from C to tmpfs (bare: {each_ns:.0f} ns each): {ratios(results)}; target 1.02x")


def programs(mounts):
    """A library with nothing in it shows what any preload library costs."""
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", "empty.so"], input="int nothing;", text=True, check=True)
    prefixes = {"bare": [], "elbowroom": PREFIXES["elbowroom"], "empty": ["env", "LD_PRELOAD=./empty.so"]}
    for program in ("/bin/true", "date"):
        loop = f"TIMEFORMAT=%R; {{ time for i in {{1..2000}}; do {program} > /dev/null; done; }} 2>&1"
        results = in_turns(lambda command: float(output_of(command)), ["bash", "-c", loop], 6, prefixes)
        bare_s = statistics.median(results["bare"])
        print(f"a shell loop of 2,000 times {program} (bare: {bare_s:.1f} s): {ratios(results)}; target 1.1x")


def startup(mounts):
    for label, command in (("true", ["true"]), ("a Python that does nothing", python("", "--data-path", "data"))):
        results = in_turns(wall_time, command, 30)
        bare, ours, duct = (statistics.median(results[name]) * 1000 for name in PREFIXES)
        added = f"elbowroom adds {ours - bare:.0f} ms, duct {duct - bare:.0f} ms, {(ours - bare) / (duct - bare):.2f}x"
        print(f"start-up and exit around {label}: {added}; target 0.33x duct")
    times = [map(float, output_of(python(GUARD)).split()) for _ in range(15)]
    entering, leaving = (statistics.median(column) * 1000 for column in zip(*times, strict=True))
    print(f"guard(): {entering:.0f} ms to enter, {leaving:.0f} ms to leave")


def idle(mounts):
    def cpu_s(processes):
        tasks = [task for process in processes for task in Path(f"/proc/{process.pid}/task").iterdir()]
        return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9

    for name in ("elbowroom", "duct"):
        job = subprocess.Popen([*PREFIXES[name], "sh", "-c", "echo started > log; exec sleep 36"])
        time.sleep(5)
        root = psutil.Process(job.pid)
        own = [root, *(child for child in root.children(recursive=True) if child.name() != "sleep")]
        before = cpu_s(own)
        time.sleep(30)
        share = (cpu_s(own) - before) / 30
        pss = sum(process.memory_full_info().pss for process in own)
        print(f"idle, {name}: {share:.2%} of a core, {pss / 1e6:.1f} MB PSS; target 0.5% and 30 MB")
        job.wait()


def resume(mounts):
    disk, delays = mounts.tmpfs("1m"), []
    source = "import sys, time; open(sys.argv[1], 'wb', 0).write(b'x'); print(time.monotonic())"
    for turn in range(20):
        filler = fill(disk)
        command = [BIN / "elbowroom", "run", "--wait", "1m", "--", *python(source, disk / str(turn))]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
            assert HELD in job.stderr.readline()
            time.sleep(0.2 + turn / 500)
            began = time.monotonic()
            filler.unlink()
            delays.append((float(job.communicate()[0]) - began) * 1000)
    print(f"from room to the write: median {statistics.median(delays):.0f} ms, worst {max(delays):.0f} ms; target 100")


if __name__ == "__main__":
    if reason := enter_private_namespace():
        sys.exit(reason)
    with tempfile.TemporaryDirectory() as scratch:
        private = Mounts(scratch)
        os.environ["ELBOWROOM_HOME"] = f"{scratch}/home"
        os.chdir(private.tmpfs("2g"))
        try:
            for benchmark in (startup, writes, programs, idle, resume, training):
                if benchmark.__name__ in (sys.argv[1:] or [benchmark.__name__]):
                    benchmark(private)
        finally:
            os.chdir("/")
            private.close()
