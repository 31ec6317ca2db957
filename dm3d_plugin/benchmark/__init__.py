"""`dm3d benchmark`: the size, speed and memory of models and operators, side by side."""
