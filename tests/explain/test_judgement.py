"""Which line is the failure, what its context makes of it, and what the verdict then says."""

import pytest

from elbowroom import explain
from elbowroom.diagnosis.logs import explain_text

ENOSPC = "OSError: [Errno 28] No space left on device"
CUDA = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
HIDDEN = "RuntimeError: [enforce fail at inline_container.cc:672] . unexpected pos 1024 vs 918"
HOLD = "elbowroom: /data is full (0 B of 83 GB free). Holding exp/m.pt; the job is waiting, not dead.\n"


def traceback(error, *frames, prefix=""):
    """Frames are "file function"."""
    lines = ['  File "{}", line 9, in {}'.format(*frame.split()) for frame in ("train.py main", *frames)]
    return "".join(f"{prefix}{line}\n" for line in ["Traceback (most recent call last):", *lines, error])


def steps(count=5):
    return "".join(f"epoch 1 step {step} loss 0.{step}\n" for step in range(count))


@pytest.mark.parametrize(
    ("cause", "log"),
    [
        ("quota", traceback(HIDDEN) + "tee: a.log: Disk quota exceeded\n"),
        ("memory", traceback("MemoryError") + traceback(HIDDEN)),
        ("disk", traceback(ENOSPC) + traceback("RuntimeError: failed finding central directory")),
        ("gpu-memory", traceback(CUDA) + "Watchdog caught collective operation timeout\nfailed (exitcode: -9)\n"),
        ("gpu-memory", "WARNING: CUDA out of memory, skipping batch\n" + traceback("AttributeError: no grad")),
        ("memory", "WARNING: CUDA out of memory, skipping batch\n" + steps() + "Killed\n"),
        ("disk", "WARNING: CUDA out of memory, retrying\n" + traceback(ENOSPC)),
        ("disk", traceback(ENOSPC) + "Training finished\n"),  # a batch script echoes that whatever happened
        ("disk", traceback(ENOSPC) + steps()),  # stderr pasted above stdout
        ("none", "WARNING: CUDA out of memory, skipping batch\n"),
        ("none", "wandb: WARNING No space left on device\n" + steps()),
        ("none", "wandb: WARNING No space left on device\n" + steps() + traceback("KeyError: 'label'")),
        ("none", traceback(CUDA) + "Retrying with batch size 16\n" + steps()),
        ("none", traceback(ENOSPC) + steps() + "Training complete\n"),
        ("none", "W tensorflow/allocator.cc:83] Allocation of 188160000 exceeds 10% of free system memory.\n"),
        ("memory", "W tensorflow/allocator.cc:83] Allocation of 1881600 exceeds 10% of free system memory.\nKilled\n"),
        ("none", traceback("KeyError: 'label'") + "failed (exitcode: -9) local_rank: 1\n"),
        ("none", "*** JOB 7 ON n1 CANCELLED AT 2025-01-01T00:00:00 DUE TO TIME LIMIT ***\nsrun: task 0: Killed\n"),
        ("none", '    12 except MemoryError:\n    13     # out of memory\n---> 14 raise X("disk full")\nKeyError: 1\n'),
        ("none", steps(50)),
        ("memory", "2025-01-01T10:00:00.1Z Killed\n"),
        ("open-files", "--> 9 raise RuntimeError( RuntimeError: Too many open files"),
        ("disk", "tee: a: No space left on device\nwandb: epoch 3\nwandb: loss 0.5\nwandb: step 9\nwandb: batch 1\n"),
        ("none", "CUDA out of memory. Tried to allocate 2.00 GiB\nAutoBatch: using batch size 12\n" + steps()),
        ("none", traceback("KeyboardInterrupt") + traceback(HIDDEN)),
        ("memory", "ModuleNotFoundError: No module named 'apex'\nloading\nKilled\n"),
        ("memory", traceback("RuntimeError: Could not allocate bytes object!") + traceback(HIDDEN)),
        ("processes", 'OSError: Resource temporarily unavailable\n  File "subprocess.py", line 9, in _fork_exec\n'),
        ("none", "WARNING: cache not saved: No space left on device\n" + "INFO: working\n" * 6),
        ("none", "WARNING: No space left on device\nbuilding\nloading\n" + traceback("KeyError: 'label'")),
        ("none", "W allocator.cc:83] Allocation of 99 exceeds 10% of system memory.\n" + traceback("TypeError: no")),
        ("none", "ERROR: CUDA out of memory\nRetrying with batch size 8\nTraining completed\n"),
        ("none", "/tmp/ray/session is over 95% full, available space: 9. Object creation will fail if so\n" + steps()),
        ("disk", "/tmp/ray/session is over 95% full, available space: 0. Object creation will fail if so\n"),
        ("quota", "ERROR: over the scratch quota\nResource usage summary:\n" + steps(30) + "Job completed\n"),
        ("memory", "INFO: task 3 was killed for lack of memory\n" + steps(30) + "Training complete\n"),
        ("memory", "Killed\n" + steps(30) + "Training complete\n"),
        ("none", "*** JOB 7 ON n1 CANCELLED AT 2025-01-01T00:00:00 ***\nsrun: task 0: Killed\n"),
        ("none", "Make sure you have enough RAM.\n" + traceback("RuntimeError: no such operator")),
        ("none", "WARNING: low on memory\nWARNING: too little memory\n" + "load\n" * 15 + traceback("OSError: no")),
        ("none", "WARNING: The object store is using /tmp instead of /dev/shm, as it has only 64 MB available\nfatal"),
        ("none", "Assertion `srcIndex < srcSelectDimSize` failed.\nRuntimeError: when calling `cublasCreate(h)`"),
        ("gpu-memory", traceback("MemoryError", "/env/cupy/cuda/memory.py alloc")),
        ("memory", traceback("MemoryError", "/env/cupy/cuda/memory.py f", *["/env/pandas/io.py read"] * 8)),
        ("truncated-file", traceback("RuntimeError: '[9]' is invalid for input of size 7", "safetensors/torch.py f")),
        ("none", "E cuda/driver.cc:9] failed to allocate 9G from device: CUDA_ERROR_OUT_OF_MEMORY\n" + steps()),
        ("none", "tcmalloc: large alloc 5302616064 bytes == 0x5605c8c30000\n" + steps()),
        ("memory", "tcmalloc: large alloc 5302616064 bytes == 0x5605c8c30000\n^C\n"),
    ],
)
def test_the_first_failure_that_the_job_did_not_survive_wins(cause, log):
    assert explain(log).cause == cause


@pytest.mark.parametrize(
    ("frame", "cause", "advice"),
    [
        ("/env/multiprocessing/synchronize.py __init__", "shm", "wrong thing to check"),
        ("/env/watchdog/observers/inotify_c.py _add_watch", "inotify", "max_user_watches"),
        ("/env/pandarallel/core.py closure", "shm", "--shm-size"),
        ("/env/tempfile.py _mkstemp_inner", "disk", "TMPDIR"),
        ("/env/datasets/arrow_writer.py write_table", "disk", "HF_HOME"),
        ("/env/ray/external_storage.py spill_objects", "disk", "RAY_TMPDIR"),
        ("/env/torch/serialization.py _save", "disk", "elbowroom plan"),
        ("/env/zipfile.py write", "disk", "outside the tree"),
    ],
)
def test_frames_decide_what_enospc_means(frame, cause, advice):
    verdict = explain(traceback(ENOSPC, frame))
    assert verdict.cause == cause
    assert advice in str(verdict)


def test_another_ranks_frames_are_not_the_context():
    failing = traceback(ENOSPC, "/env/multiprocessing/synchronize.py __init__", prefix="[rank3]: ").splitlines()
    other = traceback("RuntimeError: Connection closed by peer", *["/env/io.py write"] * 9, prefix="[rank0]: ")
    verdict = explain("\n".join([*failing[:-1], other, failing[-1]]))
    assert (verdict.cause, verdict.rank, verdict.mount) == ("shm", 3, "/dev/shm")


def test_enospc_is_certain_only_from_a_write():
    assert explain(traceback(ENOSPC, "io.py write")).confidence == "certain"
    assert explain("saving to /dev/shm/out\n" + traceback(ENOSPC, "io.py write")).confidence == "likely"
    making = explain(traceback(f"{ENOSPC}: '/my data/crops/1.png'", "io.py write"))
    assert (making.confidence, making.path) == ("likely", "/my data/crops/1.png")
    assert "inodes" in making.also_possible
    assert making.summary.endswith("elbowroom check '/my data/crops'")


def test_pasted_df_output_settles_it():
    error = traceback(f"{ENOSPC}: '/data/crops/1.png'")
    verdict = explain(error + "Filesystem Inodes IUsed IFree IUse% Mounted on\n/dev/sdb 640K 640K 0 100% /data\n")
    assert (verdict.cause, verdict.mount) == ("inodes", "/data")
    assert explain(error + "Filesystem Size Used Avail Use% Mounted on\n/dev/sdb 9G 9G 0 100% /data\n").cause == "disk"


def test_a_hidden_errno_is_said_to_be_hidden():
    verdict = explain(traceback(HIDDEN, "/databricks/python/torch/serialization.py __exit__"))
    assert (verdict.cause, verdict.confidence, verdict.pattern) == ("disk", "likely", None)
    assert set(verdict.also_possible) == {"quota", "file-size"}
    assert "hides the reason" in verdict.summary and "elbowroom check" in verdict.summary
    assert "Databricks" in verdict.fixes[0]


def test_two_different_failures_are_never_certain():
    verdict = explain(traceback(CUDA) + traceback("OSError: [Errno 122] Disk quota exceeded"))
    assert (verdict.cause, verdict.confidence, verdict.also_possible) == ("gpu-memory", "likely", ["quota"])


@pytest.mark.parametrize(
    ("log", "first_fix", "can_guard"),
    [
        ("slurmstepd: error: Detected 1 oom-kill event(s) in StepId=1.batch", "--mem", True),
        ("Last State: Terminated\nReason: OOMKilled", "resources.limits.memory", True),
        (traceback("MemoryError", "C:\\env\\numpy.py zeros"), "paging file", False),
        (traceback("OSError: [Errno 24] Too many open files", "/Users/me/a.py f"), "macOS", False),
        (traceback("RuntimeError: unable to write to file </torch_1_2>", "/opt/conda/a.py f"), "--shm-size", True),
    ],
)
def test_fixes_fit_the_platform_and_end_with_elbowroom(log, first_fix, can_guard):
    fixes = explain(log).fixes
    assert first_fix in fixes[0]
    assert fixes[-1].startswith("`elbowroom run" if can_guard else "`elbowroom check")


def test_macos_has_no_dev_shm_to_enlarge():
    verdict = explain(traceback(ENOSPC, "/Users/me/env/multiprocessing/synchronize.py __init__"))
    assert (verdict.cause, verdict.mount) == ("shm", None)
    assert "/dev/shm" not in str(verdict)


def test_rays_list_of_possible_reasons_is_only_a_guess():
    listed = "Some common causes include: (1) the process was killed by the OOM killer, (2) ray stop was called\n"
    assert (explain(listed).cause, explain(listed).confidence) == ("memory", "unknown")
    assert explain("Fatal Python error: Segmentation fault\n" + listed).cause == "none"


def test_a_guarded_job_is_not_told_to_use_the_guard():
    assert explain_text(traceback(ENOSPC), guarded=True).fixes == explain(traceback(ENOSPC)).fixes[:-1]


def test_node_and_rank_come_from_the_launcher():
    log = "  host : gpu6\n  rank : 3\nRoot Cause:\n[0]:\n  host : gpu7\n  rank : 12 (local_rank: 4)\n  exitcode : -9\n"
    verdict = explain(log)
    assert (verdict.cause, verdict.node, verdict.rank) == ("memory", "gpu7", 12)


def test_none_quotes_the_real_error():
    log = traceback("KeyError: 'label'") + "torch.distributed.elastic.errors.ChildFailedError: \n"
    assert explain(log).evidence == ["line 3: KeyError: 'label'"]


def test_a_hold_counts_only_until_it_is_resumed():
    held = explain(HOLD)
    assert (held.cause, held.mount, held.path) == ("disk", "/data", "exp/m.pt")
    assert explain(HOLD + "elbowroom: resumed after 2m 10s\n").cause == "none"
    assert explain(HOLD + "elbowroom: resumed after 2s\n" + traceback(CUDA)).confidence == "certain"


def test_a_printed_verdict_outranks_what_the_job_said():
    printed = "elbowroom: verdict (inodes, certain): /data has no inodes left.\nelbowroom:   fix 1: not out of memory\n"
    verdict = explain(traceback(ENOSPC) + printed)
    assert (verdict.cause, verdict.confidence, verdict.also_possible) == ("inodes", "certain", [])
    assert not any("elbowroom run" in fix for fix in verdict.fixes)
