"""State that grows while a model trains: labels, and the rows that belong to them."""
