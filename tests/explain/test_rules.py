"""The rules as data, and the wordings of programs that cannot be run here."""

import re
from pathlib import Path
from typing import get_args

import pytest

from elbowroom import explain
from elbowroom.diagnosis.logs.advice import ADVICE
from elbowroom.diagnosis.logs.phrases import Phrases, Text
from elbowroom.diagnosis.logs.platforms import PLATFORMS
from elbowroom.diagnosis.logs.rules import CONTEXTS, RULES
from elbowroom.diagnosis.verdict import Cause

CAUSES = [cause for cause in get_args(Cause) if cause != "none"]

WORDINGS = {
    "disk": """
        io.cc:12: Check failed: fwrite(data, 1, n, out) == n
        Unpacking stopped. Make sure that you have enough space in /var/tmp
        Job has exceeded allocated disk (4.00 GB). Consider increasing the value of request_disk.
        job 7 was removed because of disk usage
        Replicas low on disk: workerpool0.
        0/3 nodes are available: 1 node(s) had untolerated taint {node.kubernetes.io/disk-pressure: }
        fatal: unable to write new index file
        OSError: [WinError 112] There is not enough space on the disk
        OSError: [Errno 28] Auf dem Gerät ist kein Speicherplatz mehr verfügbar
        [OSError] 28
        db.cpp:9] Check failed: mdb_status == 0 (28 vs. 0)
        thread 'main' panicked: Os { code: 28, kind: StorageFull, message: "?" }
        Message: The node was low on resource: ephemeral-storage. Container train was using 90Gi
        Usage of EmptyDir volume "scratch" exceeds the limit "10Gi".
        ray.exceptions.OutOfDiskError: Local disk is full
        ResourceExhaustedError: ./model/model-3.tempstate123
        ValueError: RESOURCE_EXHAUSTED: Error writing local file "ckpt/0.0" [OS error 28: No space left on device]
        OSError: Not enough disk space. Needed: 9.1 GiB (download: 3 GiB, generated: 6.1 GiB)
    """,
    "quota": """
        npm ERR! Unknown system error -122, close
        Failed to CreateArtifact: Artifact storage quota has been hit.
        OSError: [Errno 122] Disk quota exceeded: 'out/a.pt'
        OSError: [Errno 69] Disc quota exceeded
        cp: error writing 'a': Disk quota exceeded
    """,
    "inodes": """
        Message: The node was low on resource: inodes.
        kernel: EXT4-fs warning (device sda1): Directory (ino: 7) index full, reach max htree level
    """,
    "file-size": """
        run.sh: line 3: 4100 File size limit exceeded(core dumped) python train.py
        ValueError: Message onnx.ModelProto exceeds maximum protobuf size of 2GB: 3000000000
        struct.error: 'i' format requires -2147483648 <= number <= 2147483647
    """,
    "shm": """
        ERROR: could not resize shared memory segment "/PostgreSQL.1" to 9 bytes: No space left on device
        Usage of EmptyDir volume "dshm" exceeds the limit "1Gi".
        gpu1:7:9 [0] misc/shmutils.cc:72 NCCL WARN Error: failed to extend /dev/shm/nccl-ab12Cd to 9637892 bytes
        [ERROR] [launch.py:321:sigkill_handler] ['python', 'train.py'] exits with return code = -7
        scheduler died during initialization (exit code: -7)
        ValueError: The configured object store size (20 GB) exceeds /dev/shm size (0.06 GB).
    """,
    "memory": """
        The step cannot start. Choose a machine with more memory.
        job 7 was put on hold due to high memory usage
        Job was held. Memory usage too high
        Job has gone over cgroup memory limit of 2048 megabytes.
        The replica workerpool0-0 exited with a non-zero status of 247.
        Task exited with return code Negsignal.SIGKILL
        The kernel appears to have died. It will restart automatically.
        Killedding shards:  20%|##  | 1/5 [00:10<00:40, 10s/it]
        reading the tableKilled
        alloc_tensor_range: failed to allocate CPU buffer of size 9000000
        slurmstepd: error: Detected 2 oom_kill events in StepId=77.batch. Some of the step tasks have been OOM Killed.
        1234.batch   batch   OUT_OF_ME+   0:125
        TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.
        =>> PBS: job killed: mem 9000000kb exceeded limit 8388608kb
        [99.1] Memory cgroup out of memory: Killed process 41 (python) total-vm:9000000kB
        Reason:       OOMKilled
        Message: The node had condition: [MemoryPressure].
        "OOMKilled": true,
        Container killed by YARN for exceeding memory limits. 5.5 GB of 5.5 GB physical memory used.
        java.lang.OutOfMemoryError: Java heap space
        OSError: [WinError 1455] The paging file is too small for this operation to complete.
        zsh: killed     python train.py
        Killed: 9
        **Killed**
        /bin/bash: line 27: 318 Killed sh start.sh
        train_1 exited with code 137
        train_1 exited with code 247
        exitcode  : -9 (pid: 438)
        OOM when allocating tensor with shape[9] on /device:GPU:0 by allocator gpu_host_bfc
        failed to spawn thread: The paging file is too small for this operation to complete.
        job 7 exceeds job hard limit "h_vmem" of queue "all.q" (9.0 > limit:8.0) - sending SIGKILL
        memory allocation of 68719476736 bytes failed
        ResourceExhaustedError: OOM when allocating tensor with shape[9,9] on /device:CPU:0 by allocator cpu
    """,
    "gpu-memory": """
        rocblas: memory is not available for allocation
        miopenStatusAllocFailed
        HIPBLAS_STATUS_ALLOC_FAILED when calling `hipblasCreate(handle)`
        RuntimeError: Prefill out of memory.
        wgpu error: Out of Memory
        RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem.
        RuntimeError: Failed to allocate 9 bytes on device 'cuda:0'
        torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79 GiB
        RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`
        XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8589934592 bytes.
        RuntimeError: MPS backend out of memory (MPS allocated: 9 GB, max allowed: 9.07 GB)
        MemoryError: std::bad_alloc: out_of_memory: CUDA error at: pool.hpp:70: cudaErrorMemoryAllocation
        Requested amount of GPU memory (1024 bytes) could not be allocated.
        error loading model: unable to allocate ROCm0 buffer
        Check failed: ptr Fail to allocate GPU memory 7168 bytes
        ValueError: You are trying to offload the whole model to the disk.
        metal: buffer 'w' of 9000000000 bytes is larger than the maximum allowed buffer size
        Allocator (GPU_1_bfc) ran out of memory trying to allocate 9GiB requested by op MatMul
        somelib.Error: the gpu backend has insufficient memory
    """,
    "open-files": """
        Error in file(con): all 128 connections are in use
        ImportError: libx.so: cannot open shared object file: Error 24
        RuntimeError: unable to open shared memory object </torch_1_2> in read-write mode: Too many open files (24)
        OSError: [Errno 23] Too many open files in system
    """,
    "processes": """
        OMP: Error #34
        fatal error: newosproc
        bash: fork: retry: Resource temporarily unavailable
        java.lang.OutOfMemoryError: unable to create new native thread
        runtime: failed to create new OS thread (have 65 already; errno=11)
        scheduler: Thread limit has been reached!
        Message: The node had condition: [PIDPressure].
    """,
    "memory-maps": """
        RuntimeError: unable to mmap 4096 bytes from file </torch_1_2_64000>: Cannot allocate memory (12)
        # Native memory allocation (mmap) failed to map 16384 bytes for committing reserved memory.
    """,
    "inotify": """
        Error: ENOSPC: System limit for number of file watchers reached, watch '/src'
        inotify_add_watch failed: No space left on device
        failed to create fsnotify watcher: too many open files
    """,
    "locked-memory": """
        NET/OFI could not post a buffer: Cannot allocate memory
        gpu1:7:9 [0] misc/ibvwrap.cc:252 NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory
    """,
    "truncated-file": """
        gguf_init_from_file_impl: failed to read tensor data
        zstd: a.zst : Read error (39) : premature end
        DataLossError: truncated record at 1048576
        tarfile.ReadError: unexpected end of data
    """,
    "none": """
        The process was stopped due to memory corruption
        Error: Premature end of Content-Length delimited message body
        pods "a" is forbidden: exceeded quota: q, requested: limits.memory=8Gi
        RuntimeError: shape '[9, 9]' is invalid for input of size 7
        CUDA graphs take some room. If you run out of memory, turn them off
        If out-of-memory errors occur during capture, lower the batch size
        RuntimeError: CUDA error: an illegal memory access was encountered
        triton.OutOfResources: out of resource: shared memory, Required: 131072, Hardware limit: 101376.
        ImportError: libgomp.so.1: cannot allocate memory in static TLS block
        RuntimeError: can't create new thread at interpreter shutdown
        BlockingIOError: [Errno 11] Unable to open file (unable to lock file, 'Resource temporarily unavailable')
        google.api_core.exceptions.ResourceExhausted: 429 Quota exceeded for quota metric 'Requests'
        RuntimeError: DataLoader worker (pid 9) is killed by signal: Segmentation fault.
        exits with return code = -11
        "OOMKilled": false,
        oom_kill 0
        runc: could not create session key: disk quota exceeded
        camera: VIDIOC_STREAMON: No space left on device
        mkdir /sys/fs/cgroup/memory/job7: no space left on device
        Tip: if you run out of memory, lower the batch size
        Using gradient checkpointing to avoid CUDA out of memory errors
        INFO disk: 912 GB free, memory: 14 of 512 GB, /dev/shm: 64 GB
        prompt: "How do I fix No space left on device?"
        3 workers were killed
        srun: error: Unable to allocate resources: Invalid account
        Error: failed to allocate port 29500
        run.sh: line 9: syntax error: unexpected end of file
        except torch.cuda.OutOfMemoryError:
    """,
}


@pytest.mark.parametrize(
    ("cause", "line"), [(cause, line.strip()) for cause, text in WORDINGS.items() for line in text.strip().splitlines()]
)
def test_wording(cause, line):
    assert explain(line).cause == cause


def test_every_phrase_compiles_and_every_context_has_something_to_apply_to():
    for phrases in [*(each.phrases for each in [*RULES, *CONTEXTS]), *(each.signs for each in PLATFORMS)]:
        assert all(not re.fullmatch(phrase.pattern(), "") for phrase in phrases.all)
    known = {rule.tag for rule in RULES} | set(CAUSES)
    assert all(context.on <= known for context in CONTEXTS)


@pytest.mark.parametrize("cause", CAUSES)
def test_every_cause_has_rules_fixes_and_a_section_in_the_docs(cause):
    assert any(rule.cause == cause for rule in RULES)
    assert ADVICE[cause].more and "elbowroom run" not in str([ADVICE[cause].more, *ADVICE[cause].less])
    assert f"\n## {cause}\n" in (Path(__file__).parents[2] / "docs/reference/causes.md").read_text()


@pytest.mark.parametrize(
    ("phrase", "text", "found"),
    [
        ("disk {is|} full", "DISK\n   full", True),
        ("disk full", "the disk fully synced", False),
        ("oom killed", "elbowroom killed", False),
        ("MemoryError", "ArrowMemoryError", True),
        ("errno 28", "errno 280", False),
        ("tried # bytes", "tried 1,024 bytes", True),
        ("cuda * failed", "cuda: call failed", True),
        ("cuda * failed", "cuda\nfailed", False),
    ],
)
def test_phrase_language(phrase, text, found):
    assert bool(Phrases(phrase).first(Text(text))) == found


def test_a_phrase_with_two_gaps_is_refused():
    with pytest.raises(ValueError, match="only one"):
        Phrases("a * b * c").first(Text("a"))
