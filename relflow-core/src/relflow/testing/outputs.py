"""Rules on what a model writes."""

import pyarrow as pa
import pyarrow.compute as pc

from relflow.testing.cases import SHAPES, Case
from relflow.testing.comparing import columns_of, require, same_output
from relflow.testing.rules import rule
from relflow.testing.subject import Subject


@rule(cases=lambda subject: [*subject.cases, *(Case(shape, ()) for shape in SHAPES)])
def output_is_stable_arrow(subject: Subject, case: Case) -> None:
    """Output is valid Arrow without NaN, has one row for each input row, and has one type whatever the data."""
    output, empty = subject.predict(case), subject.predict(Case(case.shape, ()))
    output.validate(full=True)
    require(len(output) == len(case.rows), f"The output has {len(output)} rows for {len(case.rows)}.")
    require(output.schema == empty.schema, f"The output has the type {output.schema}, but for no rows {empty.schema}.")
    for path, array in columns_of(output).items():
        require(not (pa.types.is_floating(array.type) and pc.is_nan(array).true_count), f"{path} holds NaN.")


@rule(cases=lambda subject: map(subject.rich, SHAPES))
def prediction_is_repeatable(subject: Subject, case: Case) -> None:
    """The same model gives the same output for the same data."""
    first, second = subject.predict(case), subject.model(case.shape).predict(subject.table(case))
    same_output(second, first, subject.reference(case.shape), "The second time")
