"""The model's file, and the upgrade of earlier formats."""
