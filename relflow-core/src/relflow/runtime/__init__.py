"""Runs a schema: loading data, fitting, evaluating, predicting and saving."""
