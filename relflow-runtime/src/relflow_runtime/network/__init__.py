"""The layers that turn a batch into tokens, and tokens into predictions."""
