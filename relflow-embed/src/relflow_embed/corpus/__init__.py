"""From text, sequences and baskets to counted pairs."""

# The defaults of `make_pairs`. They are here so that the command line can show them without importing Arrow.
MIN_COUNT, WINDOW, SUBSAMPLE, PASSES, MAX_PARTNERS = 5, 5, 1e-4, 2, 100
