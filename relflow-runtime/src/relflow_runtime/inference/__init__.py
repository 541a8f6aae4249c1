"""Running a model without a Trainer: evaluating, predicting and writing the output."""
