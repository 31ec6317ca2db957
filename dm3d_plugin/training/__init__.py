"""The training step, the state of a run, and the standalone engine."""
