"""The former place of `lease.py`, from which `supervisor/shm/clean_up.py` imports."""

from elbowroom.fileops.lease import is_open_elsewhere

__all__ = ["is_open_elsewhere"]
