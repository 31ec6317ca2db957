"""Every picture, on one projection and one palette. None needs a display."""
