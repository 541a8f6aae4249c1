"""Changes to a trained model's schema, and moving its weights to the new one."""
