"""From the data that users bring to packed levels and ragged fields. Knows paths, not schemas."""
