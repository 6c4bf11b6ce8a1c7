"""Pure functions from a run's records to what is coming."""

from elbowroom.forecast.projection import Projection

__all__ = ["Projection"]
