import pytest

from elbowroom.checkpoints.pieces import name_as_a_whole
from support.jobs import python


@pytest.mark.parametrize(
    ("roots", "named"),
    [
        ("out/model.3.pth", "out/model.3.pth"),
        ("out/checkpoint-500", "out/checkpoint-500"),
        ("out/model_and_optimizer.pt", "out/model_and_optimizer.pt"),
        ("out/step1_rank0.pt out/step1_rank1.pt", "out/step1_rank*.pt"),
        ("out/model_2.pt out/optimizer_2.pt", "out/*_2.pt"),
        ("out/model_step1_rank0.pt", None),
        ("out/rank_3/model_5.pt", None),
        ("out/model1-mp8.safetensors", None),
        ("out/consolidated.01.pth", None),
        ("out/model_part1.pt", None),
        ("out/optimizer.pt", None),
    ],
)
def test_a_piece_is_not_named_as_the_whole(roots, named):
    assert name_as_a_whole(roots.split()) == named


def test_a_verdict_names_every_shard_of_the_newest_save(elbowroom, mounts):
    source = """
        for step in range(9):
            for rank in range(2):
                open(f"model_step{step}_rank{rank}.pt", "wb").write(b"x" * 1_200_000)
    """
    elbowroom("run", "--wait=0", "--", *python(source), cwd=mounts.tmpfs("8m"))
    assert "newest whole checkpoint: model_step2_rank*.pt" in elbowroom.verdict()["evidence"]
