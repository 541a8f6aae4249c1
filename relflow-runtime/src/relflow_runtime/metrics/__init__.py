"""Losses, sample weights, metrics and diagnostics."""
