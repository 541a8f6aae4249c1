"""LightGBM on hand-made features: 15 leaves, a rate of 0.03, and early stopping on the validation rows."""

import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score


def boosted(features: list[pd.DataFrame], answers: list[np.ndarray], seed: int = 0) -> dict[str, float]:
    """The scores on the last of the training, validation and test rows."""
    labels = features[0].select_dtypes(exclude=["number", "bool"])
    kinds = {name: pd.CategoricalDtype(labels[name].dropna().unique()) for name in labels}
    known = {name: kind.categories for name, kind in kinds.items()}
    train, validate, test = (
        each.assign(**{name: each[name].where(each[name].isin(known[name])) for name in known}).astype(kinds)
        for each in features
    )
    binary = answers[0].dtype == np.bool_
    options = {"objective": "binary" if binary else "regression", "num_leaves": 15, "learning_rate": 0.03}
    model = lightgbm.train(
        {**options, "seed": seed, "num_threads": 1, "verbose": -1},
        lightgbm.Dataset(train, answers[0]),
        num_boost_round=5000,
        valid_sets=[lightgbm.Dataset(validate, answers[1])],
        callbacks=[lightgbm.early_stopping(100, verbose=False)],
    )
    predicted, truth = model.predict(test), answers[2]
    if binary:
        return {"log_loss": log_loss(truth, predicted), "auc": roc_auc_score(truth, predicted)}
    return {"rmse": float(np.sqrt(np.mean((predicted - truth) ** 2)))}
