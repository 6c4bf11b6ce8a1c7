"""The former place of `spill/shm.py`, from which `service.py` imports."""

from elbowroom.supervisor.remedies.spill.shm import ShmSpill

__all__ = ["ShmSpill"]
