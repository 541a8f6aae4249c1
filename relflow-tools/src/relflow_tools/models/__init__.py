"""Opening a saved or exported model, and what it remembers of its training files."""
