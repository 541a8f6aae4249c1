"""How a datatype declares itself, and how it is found."""
