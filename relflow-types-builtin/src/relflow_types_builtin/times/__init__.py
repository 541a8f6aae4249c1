"""DateParts and Elapsed: points in time."""
