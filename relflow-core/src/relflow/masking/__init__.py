"""Splits each leaf into what the model sees and what it must predict."""
