"""The user's data as rows: sources, files, streams, holdouts and preprocess steps."""
