"""The summary and the fixes fit the log: its platform, its device, and what the job was doing."""

import re
from itertools import combinations

import pytest

from elbowroom import explain
from elbowroom.diagnosis.logs.advice import ADVICE
from elbowroom.diagnosis.logs.platforms import ACCELERATORS, PLATFORMS
from elbowroom.diagnosis.logs.rules import CONTEXTS, RULES
from explain.test_judgement import CUDA, ENOSPC, steps, traceback
from explain.test_rules import WORDINGS

QUOTA = "OSError: [Errno 122] Disk quota exceeded"
FULL_GPU = CUDA + ". GPU 0 has a total capacity of 80.00 GiB of which 1.00 GiB is free. Including non-PyTorch memory, "
FULL_GPU += "this process has {} GiB memory in use. Of the allocated memory {} GiB is allocated by PyTorch, and {} GiB "
FULL_GPU += "is reserved by PyTorch but unallocated."


@pytest.mark.parametrize(
    ("log", "first_fix"),
    [
        ("Error for Training job a: Failed. Reason: not enough disk space", "volume_size"),
        ("The replica workerpool0-0 ran out of disk space", "boot_disk_size_gb"),
        ("AzureMLCompute job failed: the disk is full", "VM size"),
        (traceback(ENOSPC, "/home/runner/work/a.py f"), "runner"),
        ("failed to register layer: write /usr/lib/a.so: no space left on device", "docker system prune"),
        ("Evicted: The node was low on resource: memory. Stopping docker://a", "resources.limits.memory"),
        ("Error from slot1@a: Job has exceeded allocated disk (4 GB)", "request_disk"),
        ("Process `align` terminated with an error exit status (137)", "memory directive"),
        ("E failed to allocate 9G from device: CUDA_ERROR_OUT_OF_MEMORY", "ALLOW_GROWTH"),
        ("Job was held due to memory usage", "request_memory"),
        ("Job 7.pbs was ended for exceeding its jobfs quota", "-l jobfs"),
        ("OSError: Die Auslagerungsdatei ist zu klein", "paging file"),
        ("FATAL ERROR: Allocation failed - JavaScript heap out of memory", "--max-old-space-size"),
        ("g++: fatal error: Killed signal terminated program cc1plus", "MAX_JOBS"),
        ("Loading checkpoint shards: 50%|##  | 2/4\nKilled\n", "half precision"),
        ("MemoryError: Unable to allocate 3.2 TiB for an array with shape (9, 9)", "shape"),
        (FULL_GPU.format(9, 8, 0.5), "other processes"),
        (FULL_GPU.format(79, 50, 28), "expandable_segments"),
        (FULL_GPU.format(79, 77, 1), "gradient accumulation"),
        (FULL_GPU.format(79, 77, 1).replace("2.00 GiB", "200.00 GiB"), "Shrink"),
        (traceback(CUDA, "/env/transformers/modeling_utils.py from_pretrained"), "quantised"),
        (traceback(CUDA, "/env/vllm/worker.py init_device"), "gpu_memory_utilization"),
        ("ggml_backend_cuda: cudaMalloc failed: out of memory", "-ngl"),
        (traceback("OSError: Too many open files", "/env/torch/multiprocessing/reductions.py f"), "file_system"),
    ],
)
def test_the_first_fix_is_the_one_for_that_place(log, first_fix):
    assert first_fix in explain(log).fixes[0]


@pytest.mark.parametrize(
    ("log", "device", "tool"),
    [
        ("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm", "TPU", None),
        ("RuntimeError: MPS backend out of memory", "Apple GPU", None),
        ("torch.cuda.OutOfMemoryError: HIP out of memory. Tried to allocate 2 GiB", "GPU", "rocm-smi"),
        (CUDA, "GPU", "nvidia-smi"),
    ],
)
def test_the_tool_is_the_devices_own(log, device, tool):
    verdict = explain(log)
    assert f"he {device}'s memory" in verdict.summary
    assert set(re.findall(r"\w+-smi", str(verdict))) == ({tool} if tool else set())


@pytest.mark.parametrize(
    ("log", "pattern", "variable"),
    [
        (traceback(QUOTA, "/env/triton/runtime/cache.py put"), "cache", "TRITON_CACHE_DIR"),
        (traceback(f"{QUOTA}: '/home/a/.local/share/wandb/b'", "/env/tempfile.py mkstemp"), "cache", "WANDB_DATA_DIR"),
        (traceback(f"{ENOSPC}: '/tmp/tmpab12cd34'", "/env/torch/serialization.py save"), "temporary", "TMPDIR"),
        (traceback(f"{ENOSPC}: '/tmp/out/a.pt'", "/env/torch/serialization.py save"), "checkpoints", "save_top_k"),
        (traceback(ENOSPC, "/home/a/.cache/pypoetry/env/site-packages/b.py write"), None, "du -xh"),
    ],
)
def test_the_path_or_else_the_writer_names_the_folder(log, pattern, variable):
    verdict = explain(log)
    assert verdict.pattern == pattern
    assert variable in verdict.fixes[0]
    assert ("quota" in verdict.summary) == (QUOTA in log)


@pytest.mark.parametrize(
    ("log", "could_help"),
    [
        (traceback(ENOSPC), True),
        (traceback(QUOTA), True),
        ("run.sh: line 3: 4100 Killed python train.py", True),
        ("failed to register layer: no space left on device", False),
        ("The node had condition: [DiskPressure]", False),
        (traceback("OSError: Not enough disk space. Needed: 9 GiB"), False),
        ("java.lang.OutOfMemoryError: Java heap space", False),
        ("=>> PBS: job killed: vmem 9kb exceeded limit 8kb", False),
        (traceback("EOFError: Ran out of input"), False),
        (CUDA, False),
    ],
)
def test_elbowroom_is_offered_only_where_it_could_have_helped(log, could_help):
    assert any("`elbowroom run" in fix for fix in explain(log).fixes) == could_help


def test_the_platform_is_not_taken_from_a_modules_name_or_a_prompt():
    error = traceback("tensorflow.python.framework.errors_impl.ResourceExhaustedError: a; Too many open files")
    assert "macOS" not in str(explain(error))
    assert "paging" not in str(explain("PS C:\\work> docker run a\n" + traceback("MemoryError", "/app/a.py f")))


def test_a_full_inode_table_in_the_log_leaves_nothing_to_check():
    verdict = explain(f"{ENOSPC}\nFilesystem Inodes IUsed IFree IUse% Mounted on\n/dev/sdb 9M 9M 0 100% /data\n")
    assert (verdict.cause, verdict.also_possible) == ("inodes", [])
    assert "To be sure" not in verdict.summary


@pytest.mark.parametrize(
    ("log", "words", "quoted"),
    [
        (traceback("somelib.Oops: code 7") + "fatal: giving up\n", "cause is unknown", "giving up"),
        (steps() + traceback("RuntimeError: code 7"), "cause is unknown", "code 7"),
        (steps() + "Illegal instruction\n", "cause is unknown", "Illegal"),
        (steps() + "*** JOB 7 CANCELLED DUE TO TIME LIMIT ***\n", "time limit", "TIME LIMIT"),
        (steps() + "Training complete\n", "finished", None),
        ("ERROR: no display\n" + steps() + "Training complete\n", "finished", None),
        (steps() + "val error: 0.2\n", "dmesg", None),
    ],
)
def test_without_a_shortage_it_says_how_the_job_ended(log, words, quoted):
    verdict = explain(log)
    assert verdict.cause == "none"
    assert words in verdict.summary
    assert ("dmesg" in verdict.summary) == (words == "dmesg")
    assert quoted in verdict.evidence[-1] if quoted else not verdict.evidence


def test_a_verdict_is_two_short_sentences_and_three_fixes_at_most():
    for line in "".join(WORDINGS.values()).split("\n"):
        verdict = explain(f"slurmstepd: started\n{line.strip()}\n")
        assert len(re.split(r"\. (?=[A-Z])", verdict.summary)) <= 2, line
        assert len(verdict.summary) <= 160, line
        assert len(verdict.fixes) <= 3, line


@pytest.mark.parametrize("place", ["", "slurmstepd: started", "google.colab", "C:\\env\\site-packages\\a", "sagemaker"])
def test_no_two_fixes_are_alike_and_each_is_a_sentence(place):
    for line in "".join(WORDINGS.values()).split("\n"):
        fixes = explain(f"{place}\n{line.strip()}\n").fixes
        assert all(re.fullmatch(r"[A-Z`].* .*\.", fix) for fix in fixes), fixes
        for one, other in combinations([set(re.findall(r"\w{4,}", fix.lower())) for fix in fixes], 2):
            assert len(one & other) <= max(min(len(one), len(other)) / 2, 2), fixes


def test_every_sentence_in_the_rules_is_short():
    for each in [*RULES, *CONTEXTS]:
        assert len(each.says) <= 105 and ". " not in each.says, each.says
    fixes = [fix for each in [*RULES, *CONTEXTS, *ACCELERATORS] for fix in each.fixes]
    fixes += [fix for advice in ADVICE.values() for fix in (advice.more, *advice.less)]
    fixes += [fix for platform in PLATFORMS for fix in platform.fixes.values()]
    assert [fix for fix in fixes if len(fix) > 155] == []
