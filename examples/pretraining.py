"""Learn from many unlabelled shoppers, then predict who subscribes from a hundred labelled ones.

The data is generated. Each shopper favours one aisle, which no column names, and half of the aisles draw subscribers.
A hundred shoppers meet each product about twice, which is too little to learn the aisles from.
"""

import copy

import numpy as np
import pyarrow as pa

import relflow as rf

AISLES = 8
PRODUCTS = 400
LINES = 8
LABELLED = 100


def shoppers(count: int, seed: int, products: int = PRODUCTS) -> pa.Table:
    """Product `n` stands in aisle `n % AISLES`, and four lines in five come from the shopper's own aisle."""
    random = np.random.default_rng(seed)
    favourite = random.integers(AISLES, size=count)
    shape = (count, LINES)
    aisle = np.where(random.random(shape) < 0.8, favourite[:, None], random.integers(AISLES, size=shape))
    skus = AISLES * random.integers(products // AISLES, size=shape) + aisle
    lines = pa.StructArray.from_arrays([skus.ravel()], ["sku"])
    subscribes = random.random(count) < np.where(favourite % 2, 0.9, 0.1)
    return pa.table({"lines": pa.FixedSizeListArray.from_arrays(lines, LINES), "subscribes": subscribes})


def declare() -> rf.Model:
    return rf.Model.xs(batch_size=128, lines=rf.Branch(length=LINES, sku=rf.Category))


def pretrain(unlabelled: pa.Table, epochs: int) -> rf.Model:
    model = declare().update("/lines/sku", mask=rf.Mask(rate=0.3, reconstruct=True))
    return model.fit(unlabelled, max_epochs=epochs)


def fine_tune(pretrained: rf.Model, labelled: pa.Table) -> rf.Model:
    """A copy without the mask and with the target, which keeps what it knows of the lines."""
    model = copy.deepcopy(pretrained).update("/lines/sku", mask=[]).freeze("/lines")
    return fit_target(model, labelled)


def fit_target(model: rf.Model, labelled: pa.Table) -> rf.Model:
    return model.extend("/", subscribes=rf.Boolean(mask=True)).fit(labelled, 0.2, patience=10)


def show_embeddings(model: rf.Model, records: pa.Table) -> None:
    with model.override("/", embed=True), model.override("/lines", embed=True):
        output = model.predict(records)
    items = output["lines"].combine_chunks().flatten().field("embedding")
    print(f"\nEmbeddings of {len(items[0])} floats for {len(output['embedding']):,} shoppers and {len(items):,} lines.")


def main(unlabelled: int = 10_000, epochs: int = 6) -> None:
    pretrained = pretrain(shoppers(unlabelled, seed=0).drop_columns("subscribes"), epochs)
    # Later shoppers also buy products that are new, which the model cannot name.
    later = shoppers(1000, seed=1, products=PRODUCTS + 40)
    scores = pretrained.evaluate(later)["/lines/sku"]
    print(f"\nHidden products of later shoppers: {scores['coverage']:.0%} are known.")
    print(f"Log loss on those: {scores['log_loss']:.2f}, where a guess has {np.log(PRODUCTS):.2f}.\n")

    labelled = shoppers(LABELLED, seed=2)
    models = {"from scratch": fit_target(declare(), labelled), "pretrained": fine_tune(pretrained, labelled)}
    print(f"\n{f'{LABELLED} labels':<14}{'log loss':>9}{'AUC':>7}")
    for name, model in models.items():
        scores = model.evaluate(later)["/subscribes"]
        print(f"{name:<14}{scores['log_loss']:>9.3f}{scores['auc']:>7.3f}")
    show_embeddings(models["pretrained"], later)


if __name__ == "__main__":
    main()
