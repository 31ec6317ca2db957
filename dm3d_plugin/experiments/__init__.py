"""Many training runs as one experiment: studies and few-shot sweeps."""
