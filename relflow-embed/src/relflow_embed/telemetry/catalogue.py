"""Every metric with its meaning. Each is a gauge in Prometheus and a column of the observations."""

CATALOGUE = {
    "loss": "Mean negative-sampling loss of a pair.",
    "positive_score": "Mean score of the pairs in the data.",
    "negative_score": "Mean score of the sampled negatives.",
    "score_margin": "The positive score minus the negative score.",
    "pairs_trained": "Pairs trained so far.",
    "progress": "Share of the training that is done, from 0 to 1.",
    "vocabulary_size": "Tokens that have a vector.",
    "vocabulary_coverage": "Share of the token counts that the vocabulary keeps.",
    "unknown_pair_rate": "Share of the pairs skipped because a token is outside the vocabulary.",
    "l2_norm_mean": "Mean length of the vectors.",
    "l2_norm_std": "Standard deviation of the vectors' lengths.",
    "l2_norm_max": "Length of the longest vector.",
    "hubness": "Skewness of how often a vector is among the ten nearest neighbours of another, in a sample.",
}
