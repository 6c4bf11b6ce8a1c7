"""Pairs of logs that differ in one detail, which has to change the verdict."""

import pytest

from elbowroom.diagnosis.logs import explain_text


def ray_tally(killed, crashed):
    return (
        f"(raylet) [2024-03-01 10:00:00,000 E 7 7] (raylet) node_manager.cc:10: {killed} Workers (tasks / actors) "
        f"killed due to memory pressure (OOM), {crashed} Workers crashed due to other reasons at node (ID: ab)\n"
    )


@pytest.mark.parametrize(("killed", "crashed", "cause"), [(3, 0, "memory"), (10, 1, "memory"), (0, 2, "none")])
def test_rays_tally_counts_only_the_workers_killed_for_memory(killed, crashed, cause):
    assert explain_text(ray_tally(killed, crashed)).cause == cause


def test_a_job_that_finishes_after_ray_retried_its_tasks_did_not_die():
    steps = "".join(f"step {step} loss 0.{step}\n" for step in range(1, 9))
    assert explain_text(f"{ray_tally(3, 0)}{steps}Training finished\n").cause == "none"


@pytest.mark.parametrize(
    ("what", "cause"),
    [
        ("mmap file part-7.bin (size=65536)", "memory-maps"),
        ("map the file part-7.bin of 4096 bytes", "memory-maps"),
        ("mmap file part-7.bin (size=90000000000)", "memory"),
        ("mmap file part-7.bin (size: 90 GB)", "memory"),
        ("map the file part-7.bin of 90,000,000,000 bytes", "memory"),
    ],
)
def test_a_small_file_is_not_refused_for_lack_of_ram(what, cause):
    assert explain_text(f"error: could not {what}: Cannot allocate memory\n").cause == cause


def test_an_exception_need_not_be_called_an_error():
    verdict = explain_text("loading\nsolver.limits.TooManyRounds: gave up after 9\n")
    assert "The job failed" in verdict.summary
    assert "TooManyRounds" in verdict.evidence[-1]
    assert "no error" in explain_text("loading\nsolver.limits.rounds: 9\n").summary


def test_only_tensorflows_wording_gets_tensorflows_setting():
    assert (
        "TF_FORCE"
        in explain_text("E cuda_blas.cc:9] failed to create cublas handle: CUBLAS_STATUS_ALLOC_FAILED\n").fixes[0]
    )
    other = explain_text("MXNetError: Create cublas handle failed: CUBLAS_STATUS_ALLOC_FAILED\n")
    assert other.cause == "gpu-memory"
    assert "TF_FORCE" not in " ".join(other.fixes)


def test_a_failed_cpp_stream_is_not_blamed_on_torch():
    verdict = explain_text("export failed: basic_ios::clear: iostream error\n")
    assert verdict.cause == "disk"
    assert "torch" not in verdict.summary


def test_a_log_that_ends_on_a_warning_does_not_show_that_the_job_went_on():
    warning = "distributed.worker.memory - WARNING - Worker is at 83% memory usage. Pausing worker.\n"
    stopped = explain_text(warning)
    assert (stopped.cause, stopped.confidence) == ("none", "unknown")
    assert "Pausing" in stopped.evidence[0]
    assert "went on" not in stopped.evidence[0]
    assert "went on" in explain_text(f"{warning}step 1 loss 0.4\n").evidence[0]


@pytest.mark.parametrize(("reason", "cause"), [("Operation not permitted", "none"), ("Try again", "processes")])
def test_a_thread_that_was_forbidden_is_no_shortage(reason, cause):
    verdict = explain_text(f"pthread_create failed for thread 1 of 8: {reason}\nRuntimeError: can't start new thread\n")
    assert verdict.cause == cause
    assert ("seccomp" in verdict.summary) == (cause == "none")


@pytest.mark.parametrize(
    "prose",
    [
        "She opened the old laptop, but the disk was full and there was not enough memory.",
        "The message No space left on device means that a volume has filled up.",
        "Generated text:\nA server that has run out of memory stops answering its clients.",
        "<|assistant|>\nSure.\n\nThe job stopped because the disk is full.",
        "Response: RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB",
        '{"id": 7, "generated_text": "OSError: [Errno 28] No space left on device"}',
        "H-12\t-0.31\tthere is not enough memory",
        "1. **Out of memory**: lower the batch size",
    ],
)
def test_a_models_prose_is_no_error(prose):
    verdict = explain_text(f"step 1 loss 0.5\n{prose}\n")
    assert verdict.cause == "none"
    assert "failed" not in verdict.summary
    assert explain_text(f"{prose}\nKilled\n").cause == "memory"
    assert explain_text(f"{prose}\nOSError: [Errno 122] Disk quota exceeded\n").cause == "quota"


@pytest.mark.parametrize(
    ("log", "detail", "cause"),
    [
        ("{}RuntimeError: CUBLAS_STATUS_ALLOC_FAILED\n", "thread: [3,0,0] Assertion `i < n` failed.\n", "gpu-memory"),
        (
            "RuntimeError: DefaultCPUAllocator: can't allocate memory: tried to allocate 46071{} bytes",
            "0" * 14,
            "memory",
        ),
        ("{}Plan failed with an OutOfMemoryError: CUDA out of memory.\n", "conv.py:9: UserWarning: ", "gpu-memory"),
        ("WARNING: CUDA out of memory\n{}", "error: *** JOB 7 CANCELLED DUE TO TIME LIMIT ***\n", "gpu-memory"),
        ("{}srun: error: n1: task 0: Killed\n", "srun: forcing job termination\n", "memory"),
    ],
)
def test_one_detail_shows_that_nothing_ran_out(log, detail, cause):
    assert explain_text(log.format("")).cause == cause
    assert explain_text(log.format(detail)).cause == "none"


@pytest.mark.parametrize("lead", ["Failed on sample 3: ", "Question: why?\nAn error occurred: "])
def test_an_error_about_a_sample_is_no_prose(lead):
    assert explain_text(f"{lead}CUDA out of memory. GPU 0 has a total capacity of 3 GiB.\n").cause == "gpu-memory"
