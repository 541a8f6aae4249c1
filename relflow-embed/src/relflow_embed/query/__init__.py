"""Using trained vectors: neighbours, baselines and scores."""
