"""Nested records as a flat table of features, and the learners that fit such a table.

A model's members and the report's rivals are both built from these. Nothing here needs torch.
"""
