"""The answers of records: own values, windows and waits, and when each is known."""
