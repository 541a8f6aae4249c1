"""The rows to train and validate on, in memory or streamed, and holdouts."""
