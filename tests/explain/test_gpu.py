"""Why a GPU was full: by torch's figures, by the traceback, and by how far the job had come."""

import pytest

from elbowroom import explain
from explain.test_judgement import CUDA, traceback


def report(asked=0.5, free=0.25, tensors=22.5, gaps=0.25, holders=""):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {asked:.2f} GiB. GPU 0 has a total capacity of "
        f"24.00 GiB of which {free:.2f} GiB is free. {holders}Of the allocated memory {tensors:.2f} GiB is allocated "
        f"by PyTorch, and {gaps:.2f} GiB is reserved by PyTorch but unallocated."
    )


SHARED = report(tensors=11, holders="Process 4101 has 12.00 GiB memory in use. this process has 11.75 GiB in use. ")
FRAGMENTED = report(asked=7.5, free=4.5, tensors=11.5, gaps=7)
OLD = (
    "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 24.00 GiB total capacity; "
    "{} GiB already allocated; 1.00 GiB free; {} GiB reserved in total by PyTorch)"
)


@pytest.mark.parametrize(
    ("log", "summary", "first_fix"),
    [
        (report(), "ran out.", "Lower the batch size"),
        (FRAGMENTED, "7.0 GiB of it lay unused", "expandable_segments"),
        (traceback(FRAGMENTED, "a.py evaluate"), "during evaluation: 7.0 GiB", "expandable_segments"),
        (FRAGMENTED.replace(" of 24", "\nof 24").replace("is res", "is\n  res"), "unused", "expandable_segments"),
        (report(asked=11.75, free=4.5, tensors=11.5, gaps=7), "ran out.", "Lower the batch size"),
        (OLD.format(14, 22), "8.0 GiB of it lay unused", "max_split_size_mb"),
        (OLD.format(3, 4), "other processes hold", "CUDA_VISIBLE_DEVICES"),
        (SHARED, "other processes hold 12.0 GiB", "CUDA_VISIBLE_DEVICES"),
        (f"[rank0]: {SHARED}\nfailed local_rank: 0 (pid: 4100)", "another rank of this job", "set_device"),
        (f"[rank0]: {SHARED}\nfailed local_rank: 0 (pid: 9000)", "other processes", "CUDA_VISIBLE_DEVICES"),
        (report(holders="Process 7 has 23.50 GiB memory in use. "), "ran out.", "Lower the batch size"),
        (report(asked=90), "one tensor of 90.0 GiB", "Shrink"),
        (report(free=12, tensors=11, holders="11.50 GiB allowed; "), "limits itself to 11.5 GiB", "fraction"),
    ],
)
def test_the_figures_name_the_reason(log, summary, first_fix):
    verdict = explain(log)
    assert (verdict.cause, verdict.confidence) == ("gpu-memory", "certain")
    assert summary in verdict.summary
    assert first_fix in verdict.fixes[0]
    assert (verdict.pattern == "fragmentation") == ("unused" in verdict.summary)
    assert "nvidia-smi" not in str(verdict)  # the figures have already told who holds the GPU


def test_the_figures_add_up():
    assert explain(FRAGMENTED).evidence[-1] == (
        "The job asked for 7.5 GiB more, and 4.5 GiB of 24.0 GiB was free. Its tensors held 11.5 GiB, "
        "torch's unused reserve 7.0 GiB, and the driver or other processes 1.0 GiB."
    )
    assert len(explain(report(tensors=40)).evidence) == 1


@pytest.mark.parametrize("size", ["more than 1EB memory.", "17179869183.00 GiB (GPU 0; 24.00 GiB", "131071.50 GiB."])
def test_an_impossible_size_is_no_shortage(size):
    corrupt = traceback(f"RuntimeError: CUDA out of memory. Tried to allocate {size}")
    verdict = explain(f"torch.OutOfMemoryError: Caught in replica 0\nOriginal {corrupt}")
    assert verdict.cause == "none"
    assert "corrupt size" in verdict.summary
    assert "shapes" in verdict.fixes[0]
    assert explain(traceback(CUDA) + corrupt).cause == "gpu-memory"  # a rank that ran short puts the others out of step


@pytest.mark.parametrize(
    ("functions", "is_evaluation"),
    [
        ("train _do_train forward loss predict", False),
        ("train_and_evaluate forward", False),
        ("train predict forward", False),
        ("run_test backward", False),
        ("train _maybe_log_save_evaluate prediction_step compute_loss forward", True),
        ("fit validation_step forward", True),
        ("predict forward", True),
    ],
)
def test_evaluation_is_what_lies_outside_a_training_step(functions, is_evaluation):
    verdict = explain(traceback(CUDA, *(f"net.py {name}" for name in functions.split())))
    assert ("during evaluation" in verdict.summary) == ("no_grad" in str(verdict)) == is_evaluation


def trained(memory=lambda step: ""):
    return "".join(f"step {step} loss 0.5 {memory(step)}\n" for step in range(20, 3740, 20))


@pytest.mark.parametrize(
    ("before", "when", "first_fix", "pattern"),
    [
        ("  0%|   | 0/9000 [00:00<?, ?it/s]\n", "at the first step", "gradient accumulation", None),
        (trained(), "after step 3,720", "longest inputs", None),
        (" 41%|#  | 3720/9000 [10:00<14:00, 6it/s]\n", "after step 3,720", "longest inputs", None),
        ("Epoch 3:  0%|   | 0/900 [00:00<?, ?it/s]\n", "after reaching epoch 3", "longest inputs", None),
        (trained(lambda step: f"max mem: {9000 + 3 * step}"), "after step 3,720", ".detach()", "growth"),
        (trained(lambda step: f"max mem: {min(90 * step, 20000)}"), "after step 3,720", "longest inputs", None),
        ("max_steps: 5000\nnum_epoch 30, lr 0.1\nMap: 50%|#  | 500/1000\n", "ran out.", "gradient accumulation", None),
        ("Resuming\nstep 3720 loss 0.5\n", "ran out.", "gradient accumulation", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_when_it_died_says_what_to_change(before, when, first_fix, pattern):
    verdict = explain(before + traceback(report()))
    assert when in verdict.summary
    assert first_fix in verdict.fixes[0]
    assert verdict.pattern == pattern
