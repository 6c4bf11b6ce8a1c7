"""Pure functions from a run's records to what is coming."""
