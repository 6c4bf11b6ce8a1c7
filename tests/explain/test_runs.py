"""Files that hold several runs, and notebooks, in which each cell is one."""

import json

import pytest

from elbowroom import explain
from explain.test_judgement import CUDA, ENOSPC, steps, traceback

OPENING = "Loading the model\n"
LAUNCHER = traceback("torch.distributed.elastic.errors.ChildFailedError: ")
RETRIED = "[W102 10:00:00.1 CUDACachingAllocator.cpp:9] memory allocation failed with OOM on device 0 while trying\n"


@pytest.mark.parametrize("first", [OPENING + steps(3), OPENING, steps(9)], ids=["opening", "no steps", "only steps"])
@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (traceback(ENOSPC), "disk"),
        ("Killed\n", "memory"),
        (traceback("KeyError: 'label'"), "none"),
        (traceback("RuntimeError: failed finding central directory"), "truncated-file"),
        ("Training complete\n", "none"),
        ("", "none"),
    ],
)
def test_the_last_run_is_the_subject_and_an_earlier_death_is_mentioned(first, ending, cause):
    earlier = first + traceback(CUDA)
    verdict = explain(earlier + (OPENING if OPENING in first else "") + steps(30) + ending)
    assert verdict.cause == cause
    assert "gpu-memory" not in verdict.also_possible
    assert verdict.evidence[-1].startswith(f"An earlier run failed (gpu-memory) at line {earlier.count(chr(10))}: ")


def test_a_run_that_dies_before_its_first_step_is_a_run():
    verdict = explain(OPENING + traceback(CUDA) + LAUNCHER + OPENING + traceback(ENOSPC, "io.py write"))
    assert (verdict.cause, verdict.confidence) == ("disk", "certain")
    assert verdict.evidence[0].startswith("line 12: ")
    assert "This is the last, from line 8." in verdict.evidence[-2]


def test_a_run_with_no_steps_to_show_has_to_get_as_far_as_the_one_before():
    earlier = OPENING + "Building the index\n" + traceback(CUDA)
    assert explain(earlier + OPENING + "Building the index\nWrote index.bin\n").cause == "none"
    assert explain(earlier + OPENING).cause == "gpu-memory"


def test_what_ended_an_earlier_run_does_not_explain_the_last_ones_kill():
    assert explain(OPENING + steps() + traceback("KeyboardInterrupt") + OPENING + "Killed\n").cause == "memory"


@pytest.mark.parametrize(
    "after",
    [
        OPENING + LAUNCHER,  # a slower rank
        steps(30) + traceback("RuntimeError: NCCL communicator was aborted"),  # another rank's buffered output
        "Job 7 on node gpu1\nJob finished\n",  # an epilogue that repeats the prologue
        "Exception ignored in: <function>\n" + traceback("TypeError: no", "loader.py __del__"),
    ],
)
def test_what_a_dying_job_still_prints_is_no_new_run(after):
    assert explain("Job 7 on node gpu1\n" + OPENING + steps(30) + traceback(CUDA) + after).cause == "gpu-memory"


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("", "none"),
        (steps(), "none"),
        ("Wrote the samples\n", "none"),
        (traceback("KeyError: 1"), "none"),
        (traceback(ENOSPC), "disk"),
        ("Killed\n", "memory"),
        (traceback(CUDA), "gpu-memory"),
    ],
)
def test_torchs_warning_after_a_failed_try_is_no_death(ending, cause):
    assert explain(steps() + RETRIED * 3 + ending).cause == cause


def notebook(*outputs, order=None):
    counts = order or range(1, len(outputs) + 1)
    cells = [
        {"cell_type": "code", "execution_count": count, "outputs": [output]}
        for count, output in zip(counts, outputs, strict=True)
    ]
    return json.dumps({"cells": cells, "nbformat": 4}).encode()


def raised(name, message):
    heading = f"\x1b[0;31m{name}\x1b[0m{' ' * 25}Traceback (most recent call last)"
    frame = "Cell In[2], line 1\n      1 # or else: out of memory\n   (...)\n----> 9 fit()\n"
    return {"output_type": "error", "traceback": ["-" * 75, heading, frame, f"{name}: {message}"]}


def printed(text):
    return {"output_type": "stream", "text": text}


FULL_GPU = raised("OutOfMemoryError", CUDA.partition(": ")[2])


@pytest.mark.parametrize(
    ("error", "cause", "confidence"),
    [
        (FULL_GPU, "gpu-memory", "certain"),
        (raised("OutOfMemoryError", "CUDA out of memory."), "gpu-memory", "likely"),
        (
            raised("OutOfMemoryError", f"Caught OutOfMemoryError in replica 0.\nOriginal {traceback(CUDA)}"),
            "gpu-memory",
            "certain",
        ),
        (raised("MemoryError", "std::bad_alloc: CUDA error: cudaErrorMemoryAllocation"), "gpu-memory", "likely"),
        (raised("MemoryError", ""), "memory", "likely"),
        (raised("ValueError", "bad option.\nUse low_memory when there is not enough memory."), "none", "likely"),
    ],
)
def test_an_exception_is_judged_as_a_whole(error, cause, confidence):
    verdict = explain(notebook(error))
    assert (verdict.cause, verdict.confidence, verdict.also_possible) == (cause, confidence, [])
    assert explain("\n".join(error["traceback"])).cause == cause


def test_a_notebook_is_judged_by_the_last_cell_to_run_short():
    full_disk, later = raised(*ENOSPC.split(": ")), [printed(steps() + "Done\n"), raised("NameError", "model")]
    assert explain(notebook(FULL_GPU, full_disk, *later)).cause == "disk"
    assert explain(notebook(FULL_GPU, full_disk, order=[9, 2])).cause == "gpu-memory"


def test_a_cell_that_ran_short_is_found_among_many_that_only_warn_in_the_same_words():
    warns = [{"output_type": "stream", "text": ["WARNING: CUDA out of memory, skipping batch\n"]}] * 12
    verdict = explain(notebook(*warns, raised("RuntimeError", "CUDA out of memory"), *warns))
    assert verdict.cause == "gpu-memory" and verdict.evidence[0].startswith("cell 13, ")


def test_a_cell_that_ends_without_an_error_has_survived_its_warnings():
    assert explain(notebook(printed("WARNING: CUDA out of memory\n"), printed("not enough memory\n"))).cause == "none"


def uncaught(error, prefix=""):
    return traceback(error, prefix=prefix).replace("in main", "in <module>")


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (uncaught(CUDA) + uncaught(ENOSPC), "disk"),
        (uncaught(CUDA, "[rank0]: ") + uncaught(ENOSPC, "[rank1]: "), "gpu-memory"),
        (uncaught(CUDA, "[rank0]: ") + LAUNCHER + uncaught(ENOSPC, "[rank0]: ") + LAUNCHER, "disk"),
        (uncaught(CUDA) + "During handling of the above exception:\n" + uncaught("KeyError: 1"), "gpu-memory"),
        (uncaught(CUDA) + uncaught("FileNotFoundError: model.pt").replace("train.py", "score.py"), "gpu-memory"),
        (steps(9) + uncaught(CUDA) + "".join(steps(40).splitlines(True)[9:]), "none"),
    ],
)
def test_a_process_dies_only_once(log, cause):
    assert explain(log).cause == cause


def test_an_exception_that_was_caught_is_outlived_by_ordinary_output():
    served = [f"INFO: request {number} took 2 s\n" for number in range(30)]
    assert explain(traceback(CUDA) + "".join(served)).cause == "none"
    assert explain(traceback(CUDA) + "".join(served[:6])).confidence == "likely"
    assert explain(uncaught(CUDA) + "".join(served)).cause == "gpu-memory"


def test_a_job_that_caught_an_error_and_was_killed_later_died_of_the_kill():
    kill = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch\n"
    assert explain(traceback(CUDA) + kill).cause == "memory"
    assert explain(uncaught(CUDA) + kill).cause == "gpu-memory"


@pytest.mark.parametrize(("lines", "cause"), [(5, "disk"), (500, "none")])
def test_a_message_long_before_an_unrelated_crash_is_not_its_cause(lines, cause):
    log = "tee: a.log: No space left on device\n" + "building a layer\n" * lines + uncaught("KeyError: 1")
    assert explain(log).cause == cause
