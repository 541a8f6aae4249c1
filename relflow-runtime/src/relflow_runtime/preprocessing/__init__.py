"""The user's own functions from table to table."""
