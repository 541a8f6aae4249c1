"""The one way to open a table, and to write one."""
