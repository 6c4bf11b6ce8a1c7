"""Tells checkpoints from other files, says which are whole, and decides which may go. It only reads."""

from elbowroom.checkpoints.model import Checkpoint, SeenFile, Series
from elbowroom.checkpoints.series import may_be_checkpoint, newest_whole, recognise

__all__ = ["Checkpoint", "SeenFile", "Series", "may_be_checkpoint", "newest_whole", "recognise"]
