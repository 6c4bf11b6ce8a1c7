"""A seeded few of scripts/kill_trials.py."""

import runpy
from pathlib import Path

import pytest

TRIALS = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "kill_trials.py"))


@pytest.mark.parametrize("kind", TRIALS["KINDS"])
@pytest.mark.slow
def test_a_kill_loses_nothing(mounts, tmp_path_factory, kind):
    kills = (TRIALS["Trial"](kind, seed, tmp_path_factory.mktemp(kind)).run() for seed in range(20))
    assert any(kills) and any(kills), "twenty trials gave fewer than two kills in mid-work"
