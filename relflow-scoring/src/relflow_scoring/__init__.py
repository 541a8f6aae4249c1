"""Scores an exported relflow model, without torch."""
