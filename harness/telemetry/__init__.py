"""GPU sensors, step profiles and series derived from a run's samples."""
