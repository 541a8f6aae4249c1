"""`relflow embed`."""
