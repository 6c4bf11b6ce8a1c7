"""`--keep`, `--thin` and `--checkpoints`: deletes what `checkpoints/retention.py` says may go."""
