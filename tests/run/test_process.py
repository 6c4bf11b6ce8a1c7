"""The job cannot tell that it is guarded, and neither can whoever started it."""

import json
import os
import pty
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import elbowroom as package
from elbowroom.supervisor.monitors.launchers import inside_out
from support.cramped import fill
from support.holding import DIGEST, rescue, write_megabytes, writer
from support.jobs import ELBOWROOM, python, wait_until

CATCHABLE = sorted(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
COUNT_SIGNALS = """
    import signal, sys
    everything = signal.valid_signals()
    signal.pthread_sigmask(signal.SIG_BLOCK, everything)
    print("ready", flush=True)
    while (number := signal.sigwaitinfo(everything).si_signo) != signal.SIGRTMAX:
        print(f"<{number}>", flush=True)
"""


@pytest.mark.parametrize(
    ("script", "status"), [("exit 0", 0), ("exit 42", 42), ("kill -TERM $$", -15), ("kill -9 $$", -9)]
)
def test_exit_status(elbowroom, script, status):
    job = elbowroom("run", "--", "sh", "-c", script)
    assert (job.returncode, job.stderr) == (status, "")


def test_programs_that_cannot_start(elbowroom, tmp_path):
    (tmp_path / "plain").write_text("echo no interpreter line")
    missing, forbidden = elbowroom("run", "--", "no-such-program"), elbowroom("run", "--", "./plain")
    assert (missing.returncode, missing.stderr) == (127, "elbowroom: no-such-program: command not found\n")
    assert (forbidden.returncode, forbidden.stderr) == (126, "elbowroom: ./plain: Permission denied\n")
    (tmp_path / "plain").chmod(0o755)
    assert elbowroom("run", "--", "./plain").stdout == "no interpreter line\n"


@pytest.mark.parametrize(
    "arguments", [[], ["--"], ["--wait", "soon", "true"], ["--keep", "0", "true"], ["--what", "true"]]
)
def test_wrong_usage(elbowroom, arguments):
    job = elbowroom("run", *arguments)
    assert job.returncode == 2 and job.stderr.startswith("elbowroom: ") and job.stderr.count("\n") == 1


def test_help_and_version(elbowroom):
    assert elbowroom("--version").stdout == f"elbowroom {package.__version__}\n"
    for command in ("run", "room", "restore", "status", "explain", "check", "plan", "report", "demo"):
        assert command in elbowroom("--help").stdout and elbowroom(command, "--help").returncode == 0


def test_the_job_inherits_what_it_would_have(elbowroom):
    probe = "grep -E 'SigBlk|SigIgn|Umask' /proc/self/status; ls /proc/self/fd; ulimit -n; cat; env | grep -E '^L[AC]'"
    prefix = ["sh", "-c", 'trap "" HUP; ulimit -Sn 777; exec 7</dev/null; echo in | LANG=C "$@"', "sh"]
    bare = elbowroom.spawn([*prefix, "sh", "-c", probe]).wait()
    assert "777\nin\n" in bare.stdout
    assert elbowroom("run", "--", "sh", "-c", probe, prefix=prefix).stdout == bare.stdout


def test_it_runs_with_its_standard_descriptors_closed(elbowroom, tmp_path):
    prefix = ["sh", "-c", '"$@" <&- >&- 2>&-', "sh"]
    job = elbowroom("run", "--", "sh", "-c", "! test -e /proc/self/fd/1 && ! test -e /proc/self/fd/2", prefix=prefix)
    assert job.returncode == 0 and elbowroom.journal().exit["code"] == 0


def test_the_job_keeps_its_own_preload_and_sitecustomize(elbowroom, tmp_path):
    (tmp_path / "own.c").write_text("int getpgrp(void) { return 12345; }")
    subprocess.run(["cc", "-shared", "-fPIC", tmp_path / "own.c", "-o", tmp_path / "own.so"], check=True)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MINE = True")
    source = "import os, sitecustomize, sys; print(os.getpgrp(), sitecustomize.MINE, sys.path)"
    env = {"LD_PRELOAD": tmp_path / "own.so", "PYTHONPATH": tmp_path / "site"}
    job = elbowroom("run", "--", *python(source), env=env)
    assert job.stdout.startswith("12345 True") and job.stdout == elbowroom.spawn(python(source), env=env).wait().stdout


def test_the_job_sees_its_own_handlers(elbowroom):
    source = """
        import ctypes, signal
        libc = ctypes.CDLL(None)
        libc.signal.restype = ctypes.c_void_p
        mine = ctypes.cast(libc.getpid, ctypes.c_void_p)
        for number in (signal.SIGBUS, signal.SIGTERM):
            print(signal.getsignal(number).name, libc.signal(number, mine), libc.signal(number, None) == mine.value)
    """
    assert elbowroom("run", "--", *python(source)).stdout == "SIG_DFL None True\n" * 2


@pytest.mark.parametrize("target", ["supervisor", "group"])
def test_every_signal_arrives_once(elbowroom, target):
    job = elbowroom.start("run", "--", *python(COUNT_SIGNALS)).expect("ready")
    for number in CATCHABLE[:-1]:
        os.kill(job.pid if target == "supervisor" else -job.pid, number)
        job.expect(f"<{number}>")
    os.kill(job.pid, signal.SIGRTMAX)
    assert job.wait().stdout.split()[1:] == [f"<{number}>" for number in CATCHABLE[:-1]]


def test_a_signal_sent_to_each_process_in_turn_arrives_once(elbowroom):
    job = elbowroom.start("run", "--", *python(COUNT_SIGNALS)).expect("ready")
    children = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
    for pid in (*map(int, children), job.pid):
        os.kill(pid, signal.SIGRTMIN)
    os.kill(job.pid, signal.SIGRTMAX)
    assert job.wait().stdout.split()[1:] == [f"<{signal.SIGRTMIN}>"]


def test_job_control_in_a_real_shell(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, signal\n"
        "signal.signal(signal.SIGINT, lambda *_: os.write(1, b'got INT\\n'))\n"
        "print('terminal', os.isatty(0), os.tcgetpgrp(0) == os.getpgrp())\n"
        "print('read', input().upper())\n"
        "raise SystemExit(7)\n"
    )
    shell, terminal = pty.fork()
    if not shell:
        os.execvpe("bash", ["bash", "--norc", "--noediting", "-i"], os.environ | {"HISTFILE": os.devnull})
    screen = []

    def send(keys, expected):
        def shown():
            while select.select([terminal], [], [], 0)[0]:
                screen.append(os.read(terminal, 4096).decode())
            return expected in "".join(screen)

        os.write(terminal, keys.encode())
        wait_until(shown, describe=lambda: "".join(screen))

    try:
        send(
            shlex.join([*ELBOWROOM, "run", "--", sys.executable, str(tmp_path / "job.py")]) + "\n", "terminal True True"
        )
        send("\x03", "got INT")
        send("\x1a", "Stopped")
        send("echo back$((1+1)); fg; echo status $?\n", "back2")
        send("hello\n", "status 7")
        assert "read HELLO" in "".join(screen) and "".join(screen).count("got INT") == 1
    finally:
        os.kill(shell, signal.SIGKILL)
        os.waitpid(shell, 0)
        os.close(terminal)


def test_as_first_process_of_a_container(elbowroom, mounts):
    source = """
        import os, signal, subprocess, time
        orphan = int(subprocess.check_output(["sh", "-c", "sleep 0.1 >/dev/null & echo $!"]))
        while os.path.exists(f"/proc/{orphan}"):
            time.sleep(0.01)
        print("reaped by", os.getppid(), flush=True)
        os.kill(1, signal.SIGTERM)
        time.sleep(60)
    """
    job = elbowroom("run", "--", *python(source), prefix=["unshare", "--pid", "--fork", "--mount-proc"])
    assert (job.stdout, job.returncode) == ("reaped by 1\n", 143)


@pytest.mark.parametrize(
    "broken",
    [
        "supervisor.holds.holds.Holds.begin",
        "supervisor.tracking.disks.Disks.tick",
        "supervisor.service.Supervisor.start",
        "protocol.shared_state.SharedState.__init__",
        "supervisor.core.server.Server._admit",
        "supervisor.core.loop.Loop.drain",
    ],
)
def test_no_bug_ends_the_job_or_strands_it(elbowroom, mounts, broken):
    module, name, method = broken.rsplit(".", 2)
    disk = mounts.tmpfs("1m")
    source = f"""
        import sys
        from elbowroom.cli import main
        from elbowroom.{module} import {name}
        assert {method!r} in vars({name})
        {name}.{method} = lambda *arguments: 1 / 0
        main(["run", "--wait", "1s", "--", "sh", "-c", "head -c 2000000 /dev/zero > {disk}/f; sleep 0.3; exit 9"])
    """
    job = elbowroom.spawn(python(source))
    assert job.process.wait(60) == 9 and "Traceback" not in job.stderr


def test_nested_guards(elbowroom, mounts):
    disk = mounts.tmpfs("8m")
    filler = fill(disk)
    job = rescue(elbowroom.start("run", "--", *ELBOWROOM, "run", "--", *write_megabytes(disk / "f")), filler)
    assert job.stderr.count("is full") == 1


def test_installed_under_a_path_with_a_space_and_a_colon(elbowroom, mounts, tmp_path):
    odd = tmp_path / "my files: 2"
    shutil.copytree(Path(package.__file__).parent, odd / "elbowroom")
    disk = mounts.tmpfs("8m")
    filler = fill(disk)
    job = elbowroom.start("run", "--wait", "10m", "--", *writer("stdio", disk), cwd=odd, env={"TMPDIR": tmp_path})
    assert rescue(job, filler).stdout == DIGEST
    assert list(tmp_path.glob("elbowroom-*/links/*/libelbowroom.so"))


@pytest.mark.parametrize("command", [["busybox", "true"], ["sh", "-c", "busybox sleep 2 & busybox sleep 2; wait"]])
def test_a_static_program_is_named_once(elbowroom, needs, command):
    needs("busybox")
    job = elbowroom("run", "--", *command)
    assert job.returncode == 0 and job.stderr.count("cannot see what busybox writes (it is statically linked)") == 1


def test_a_program_started_with_a_bare_environment_is_named(elbowroom):
    assert (
        "without elbowroom's LD_PRELOAD"
        in elbowroom.start("run", "--", "env", "-i", "sleep", "60").expect("cannot see").stderr
    )


@pytest.mark.parametrize(
    ("wrapped", "advised"),
    [
        ("srun -N 2 --gres=gpu:1 -l -c4 python a.py", "srun -N 2 --gres=gpu:1 -l -c4 elbowroom run -- python a.py"),
        ("docker run --rm -it --gpus all -v a:b img python a.py", "-v a:b img elbowroom run -- python a.py"),
        ("docker run -e HF_TOKEN=abc img", "docker run -e 'HF_TOKEN=***' img elbowroom run -- COMMAND"),
        ("apptainer exec --nv -B /data i.sif python a.py", "i.sif elbowroom run -- python a.py"),
        ("sbatch -t 5 --wrap 'python a.py'", "sbatch -t 5 --wrap 'elbowroom run -- python a.py'"),
        ("sbatch job.sh", "in the batch script, in front of the job: srun elbowroom run -- python train.py"),
    ],
)
def test_launchers_are_turned_inside_out(wrapped, advised):
    assert inside_out(shlex.split(wrapped))[1].endswith(advised)


def test_a_launcher_still_runs_and_gets_none_of_our_variables(elbowroom, tmp_path):
    (tmp_path / "srun").symlink_to(shutil.which("env"))
    job = elbowroom("run", "--", tmp_path / "srun", "env")
    assert "elbowroom run -- env" in job.stderr and "PATH=" in job.stdout and "libelbowroom" not in job.stdout


def test_away_from_linux_the_job_is_only_watched(elbowroom):
    source = """
        import sys
        from elbowroom.supervisor.options import Options
        from elbowroom.supervisor.entry.watch_only import run_watched
        sys.exit(run_watched(["sh", "-c", "exit 3"], Options()))
    """
    job = elbowroom.spawn(python(source)).wait()
    assert job.returncode == 3 and "only watched" in job.stderr
    assert elbowroom.journal().last("disk") and elbowroom.verdict()["cause"] == "none"


def test_as_an_ordinary_user(elbowroom, mounts, stranger):
    disk = mounts.ext4("32m")
    filler = fill(disk, leave=1 << 20)
    job = elbowroom.start("run", "--", *writer("mapped", disk), prefix=stranger.prefix, cwd=disk)
    assert rescue(job, filler).stdout == DIGEST and (disk / "out").stat().st_uid == stranger.uid


def test_another_user_cannot_talk_to_the_supervisor(elbowroom, stranger):
    elbowroom.start("run", "--", "sh", "-c", "echo ready; sleep 60", prefix=stranger.prefix, cwd="/").expect("ready")
    name = json.loads(next(stranger.home.glob("runs/*/*")).read_text().splitlines()[0])["socket"]
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(f"\0{name}")
        assert select.select([connection], [], [], 30)[0] and connection.recv(100) == b""
    source = f"from elbowroom.injob.channel import ask; print(ask({{'type': 'give_up'}}, 30, {name!r}))"
    assert elbowroom.spawn([*stranger.prefix, *python(source)], cwd="/").wait().stdout == "{'held': 0}\n"
