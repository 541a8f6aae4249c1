"""Number and Quantile: quantities."""
