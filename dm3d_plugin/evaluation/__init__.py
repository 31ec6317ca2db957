"""Metrics, result files and pictures."""
