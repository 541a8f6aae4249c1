"""From counted pairs to trained rows."""
