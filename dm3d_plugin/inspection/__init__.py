"""What the deformable scan does to a cloud: `recording` watches a model, and the other modules show what it saw."""
