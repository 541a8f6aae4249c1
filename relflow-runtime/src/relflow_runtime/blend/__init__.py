"""The members that predict beside the network: boosted trees, a linear model, and a regression on label counts."""
