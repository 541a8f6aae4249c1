"""From text, sequences and baskets to counted pairs."""
