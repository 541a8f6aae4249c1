"""The base classes that a datatype builds on."""
