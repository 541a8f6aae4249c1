"""Embed leaves, encode branches from the bottom up, decode targets. All of it on packed items."""
