"""The one pipeline from rows to a bound batch."""
