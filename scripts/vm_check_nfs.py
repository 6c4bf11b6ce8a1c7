"""The checks on real NFS: the guest's kernel is both server and client, on its own loopback.

Files are compared on the server's ext4, past the client's cache.
"""

import functools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support.jobs import JOBS, wait_until

MIB = 1 << 20
USER = 1000
SERVED = Path("/run/served")
EXPORTS = {"data": "/dev/vdc", "away": "/dev/vdd"}
VERSIONS = ("nfs3", "nfs4")
HELD = "Holding"


def shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


@functools.cache
def start_server():
    shell(f"""
        mount -t tmpfs state /var/lib/nfs
        cd /var/lib/nfs; mkdir v4recovery rpc_pipefs; touch etab rmtab
        mount -t nfsd nfsd /proc/fs/nfsd
        ip link set lo up
        mkdir {SERVED} /run/rpcbind; mount -t tmpfs served {SERVED}
        rpcbind
        exportfs -i -o ro,fsid=0,no_subtree_check 127.0.0.1:{SERVED}
    """)
    for number, (name, device) in enumerate(EXPORTS.items(), 1):
        shell(f"""
            mkdir {SERVED / name}; mount -o usrquota,grpquota {device} {SERVED / name}; chmod 1777 {SERVED / name}
            exportfs -i -o rw,sync,fsid={number},no_subtree_check 127.0.0.1:{SERVED / name}
        """)
    shell("rpc.mountd; rpc.nfsd --grace-time 10 --lease-time 10 4; rpc.rquotad")
    for name in EXPORTS:
        shell(f"""
            mkdir -p /run/nfs3/{name} /run/nfs4/{name}
            mount -t nfs -o vers=3,nolock 127.0.0.1:{SERVED / name} /run/nfs3/{name}
            mount -t nfs -o vers=4.2 127.0.0.1:/{name} /run/nfs4/{name}

        """)


def on_server(path):
    return SERVED.joinpath(*Path(path).resolve().parts[3:])


def contents(megabytes):
    return random.Random(0).randbytes(int(megabytes * MIB))


class Export:
    """A fresh folder on a mount with no limit, one on another mount, and the ways to run short."""

    def __init__(self, elbowroom, version, as_user):
        start_server()
        self.make_room()
        for name in EXPORTS:
            for old in (SERVED / name).glob("job*"):
                shutil.rmtree(old)
        self._elbowroom, self._as_user = elbowroom, as_user
        self.folder, self.away = (Path("/run", version, name, f"job{time.monotonic_ns()}") for name in EXPORTS)
        subprocess.run([*as_user, "mkdir", self.folder, self.away], check=True)

    def fill(self, leave_megabytes):
        os.sync()
        shell(
            f"fallocate -l {shutil.disk_usage(SERVED / 'data').free - int(leave_megabytes * MIB)} {SERVED}/data/filler"
        )

    def quota(self, megabytes, kind="-u", soft_megabytes=0):
        shell(f"setquota {kind} {USER} {int(soft_megabytes * 1024)} {int(megabytes * 1024)} 0 0 {SERVED}/data")

    def make_room(self):
        (SERVED / "data/filler").unlink(missing_ok=True)
        self.quota(0)
        self.quota(0, "-g")

    def start(self, *arguments, **options):
        return self._elbowroom.start(*arguments, prefix=self._as_user, cwd=self.folder, **options)

    def write(self, way, count, megabytes, *flags, **options):
        command = [sys.executable, "-S", JOBS / "remote_writers.py", way, count, megabytes]
        return self.start("run", "--wait", "2m", *flags, "--", *command, **options)

    def rescue(self, job):
        job.expect(HELD)
        time.sleep(2)  # many retries, each of which has to fail cleanly
        self.make_room()
        return job

    def wrong(self, megabytes):
        return {path.name for path in self.folder.glob("model*") if on_server(path).read_bytes() != contents(megabytes)}

    def assert_right(self, job, count, megabytes):
        assert job.wait().returncode == 0 and "damaged" not in job.stderr, job
        assert len(list(self.folder.glob("model*"))) == count and not self.wrong(megabytes), job

    def assert_named(self, job, megabytes):
        """Exactly the files that are wrong on the server are named, at the end and by `explain`."""
        job.wait()
        wrong, evidence = self.wrong(megabytes), json.loads(self.start("explain", "--json").wait().stdout)["evidence"]
        for lines in (job.stderr.splitlines(), evidence):
            named = {line.rpartition(" ")[2] for line in lines if "damaged, do not use" in line}
            assert named == wrong != set(), (named, wrong, job)


def check_hold(nfs):
    """on a full export, writes of 12 MB are held and then right"""
    nfs.fill(14.9)
    nfs.assert_right(nfs.rescue(nfs.write("write", 2, 12)), 2, 12)


def check_append(nfs):
    """lines appended to a log are held, and none is lost or repeated"""
    nfs.fill(0.5)
    nfs.assert_right(nfs.rescue(nfs.write("append", 1, 1)), 1, 1)


def check_spill(nfs):
    """--spill carries a job through a full export"""
    nfs.fill(6)
    nfs.assert_right(nfs.write("write", 4, 2, "--spill", nfs.away), 4, 2)


def check_room(nfs):
    """`room --spill` frees a held job"""
    nfs.fill(5)
    job = nfs.write("write", 3, 2).expect(HELD)
    room = nfs.start("room", "--spill", nfs.away).wait()
    assert room.returncode == 0, room
    nfs.assert_right(job, 3, 2)


def check_quota_check(nfs):
    """`check` reads the user's quota, the group's, and a soft limit whose grace is over"""

    def limit_megabytes():
        answer = json.loads(nfs.start("check", ".", "--need", "500M", "--json").wait().stdout)
        assert answer["fits"] is False, answer
        return answer["places"][0]["quota"]["limit_bytes"] / MIB

    nfs.quota(10)
    assert limit_megabytes() == 10
    nfs.quota(8, "-g")
    assert limit_megabytes() == 8
    nfs.quota(7, soft_megabytes=1)
    nfs.assert_right(nfs.write("write", 1, 2), 1, 2)
    assert limit_megabytes() == 7
    shell(f"setquota -T -u {USER} 1 unset {SERVED}/data")
    time.sleep(2)
    assert limit_megabytes() == 1


def check_quota_hold(nfs):
    """the job's very first write is over the quota, and is held"""
    nfs.quota(3)
    job = nfs.rescue(nfs.write("write", 2, 6))
    nfs.assert_right(job, 2, 6)
    assert "quota" in job.stderr, job


def check_quota_spill(nfs):
    """--spill works under a group's quota"""
    nfs.quota(6, "-g")
    nfs.assert_right(nfs.write("write", 4, 2, "--spill", nfs.away), 4, 2)


def check_quota_keep(nfs):
    """--keep works under a quota"""
    nfs.quota(7)
    nfs.assert_right(nfs.write("write", 5, 2, "--keep", "2", "--checkpoints", "model.*.bin"), 3, 2)


def check_lost(nfs):
    """stores to a mapping that the server drops are found, and the files named"""
    nfs.quota(5)
    nfs.assert_named(nfs.write("map", 4, 2), 2)


def check_lost_at_exit(nfs):
    """so is what a program that cannot be seen loses behind a shell's redirect"""
    nfs.fill(1)
    source = Path(tempfile.mkdtemp(), "source")
    source.parent.chmod(0o755)
    source.write_bytes(contents(2))
    nfs.assert_named(nfs.start("run", "--", "sh", "-c", f"busybox cat {source} > model.0.bin; true"), 2)


def check_lost_and_keep(nfs):
    """--keep does not take damaged saves for whole ones"""
    nfs.fill(4.5)
    job = nfs.rescue(nfs.write("map_then_write", 4, 2, "--keep", "2", "--checkpoints", "model.*.bin"))
    nfs.assert_named(job, 2)
    assert len(list(nfs.folder.glob("model*"))) == 4 and nfs.wrong(2) == {"model.2.bin", "model.3.bin"}, job


def check_output(nfs):
    """with the job's output in a log on the full export, elbowroom's own lines do not break it"""
    nfs.quota(3)
    with open(nfs.folder / "log", "ab", opener=_as_owner) as log:
        job = nfs.write("write", 2, 2, stdout=log, stderr=log)
        wait_until(lambda: '"held"' in nfs.start("status", "--json").wait().stdout, 120)
        nfs.make_room()
        nfs.assert_right(job, 2, 2)
    text = on_server(nfs.folder / "log").read_text()
    assert HELD in text and "\0" not in text and text.count("saved") == 2 and "damaged" not in text, text


def _as_owner(path, flags):
    """The server takes root for nobody, and goes by who opened the file."""
    os.setegid(USER)
    os.seteuid(USER)
    try:
        return os.open(path, flags, 0o644)
    finally:
        os.seteuid(0)
        os.setegid(0)


def check_home(nfs):
    """a journal on the full export shows the hold, keeps the verdict and has no holes"""
    home = {"ELBOWROOM_HOME": nfs.folder / "home"}
    nfs.quota(4)
    job = nfs.write("write", 2, 3, env=home).expect(HELD)
    (journal,) = on_server(nfs.folder).glob("home/runs/*/*.jsonl")
    assert json.loads(nfs.start("status", "--json", env=home).wait().stdout)["run"]["state"] == "held"
    nfs.start("room", "--give-up", env=home).wait()
    assert job.wait().returncode == 1, job
    records = [json.loads(line) for line in journal.read_bytes().splitlines()]
    assert [record["cause"] for record in records if record["k"] == "verdict"] == ["quota"], records


def checks(as_user):
    """Each check for each version, by names such as nfs3_hold."""

    def on(version, check):
        return functools.wraps(check)(lambda elbowroom: check(Export(elbowroom, version, as_user)))

    own = {name.removeprefix("check_"): check for name, check in globals().items() if name.startswith("check_")}
    return {f"{version}_{name}": on(version, check) for version in VERSIONS for name, check in own.items()}
