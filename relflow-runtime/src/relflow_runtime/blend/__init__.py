"""The members that predict beside the network: boosted trees, and a regression on counts of labels."""
