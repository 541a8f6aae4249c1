"""What a file leaves open is settled by a flag, a schema or a model, and a column that is not used stops nothing."""

import dataclasses
import json
from datetime import date, datetime
from types import SimpleNamespace

import pyarrow as pa
import pytest

import relflow as rf
import relflow_tools
from relflow_data.dialect import Dialect
from relflow_data.opener import open_table, read_table
from relflow_data.provenance import remembered_dialect
from relflow_data.roles import SourceTable


@pytest.fixture
def file(tmp_path):
    def file(text, name="a.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return file


@pytest.fixture
def births(file, monkeypatch):
    monkeypatch.setattr("relflow_data.text.dates.datetime", SimpleNamespace(now=lambda zone: date(2026, 6, 1)))
    return lambda *years: file("k,v\n" + "".join(f"a,15-Jan-{year}\n" for year in years))


def years(table):
    return [day.year for day in table["v"].to_pylist()]


@pytest.mark.parametrize("written", [(35, 71), (39,), (71, 27)])
def test_two_digit_years_in_the_future_are_refused_until_the_first_year_is_given(births, written):
    with pytest.raises(rf.DataError, match=r"column 'v'.*--first-year 1927"):
        read_table(births(*written))
    read = read_table(births(*written), dialect=Dialect(first_year=1927))
    assert years(read) == [1900 + year for year in written]
    assert years(read_table(births(30), types=read.schema, remembered=open_table(read).dialect)) == [1930]


def test_recent_two_digit_years_may_run_into_next_year(births):
    assert years(read_table(births(26, 27))) == [2026, 2027]
    assert years(read_table(births(26, 55), dialect=Dialect(first_year=2000))) == [2026, 2055]


def test_a_dialect_stored_without_a_first_year_reads_as_it_did(births):
    stored = dataclasses.asdict(Dialect(","))
    assert remembered_dialect(SimpleNamespace(provenance={"dialect": stored})).first_year is None
    del stored["first_year"]
    remembered = remembered_dialect(SimpleNamespace(provenance={"dialect": stored}))
    assert years(read_table(births(39, 40), remembered=remembered)) == [2039, 1940]
    assert SourceTable(types="", rows=1, dialect=stored).dialect == remembered


@pytest.mark.parametrize("given", ["%d/%m/%Y", "%d/%m/%Y %H:%M"])
def test_one_date_format_serves_dates_and_times(file, given):
    path = file("at,on\n3/4/2021 9:30,5/6/2022\n3/4/2021 9:30:15 PM,1/2/2022\n")
    read = read_table(path, dialect=Dialect(date_format=given))
    assert read.to_pydict() == {
        "at": [datetime(2021, 4, 3, 9, 30), datetime(2021, 4, 3, 21, 30, 15)],
        "on": [date(2022, 6, 5), date(2022, 2, 1)],
    }
    assert read_table(path, types=read.schema, remembered=open_table(read).dialect) == read


def test_a_format_with_a_full_year_does_not_make_two_digits_the_first_century(file):
    assert years(read_table(file("k,v\na,1/2/24\n"), dialect=Dialect(date_format="%d/%m/%Y"))) == [2024]


def test_a_line_of_spaces_is_left_out_but_not_inside_quotes(file):
    assert read_table(file('k,v\n"a\n  \nb",3\n \t\nc,5\n')).to_pydict() == {"k": ["a\n  \nb", "c"], "v": [3, 5]}
    with pytest.raises(rf.DataError, match="line 5, column 'v'"):
        read_table(file("k,v\na,1\n  \nb,2\nc,x\n"))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_dropped_column_needs_no_one_type(file, name):
    rows = [{"odd": n if n else {"a": 1}, "x": n % 7, "y": n % 3 == 0} for n in range(40)]
    text = "odd,x,y\n" + "".join(f"{n or 'oops'},{n % 7},{n % 3 == 0}\n" for n in range(40))
    path = file(text if name == "a.csv" else "\n".join(map(json.dumps, rows)), name)
    with pytest.raises(rf.DataError, match="'odd'"):
        relflow_tools.infer(path, "y")
    assert set(relflow_tools.infer(path, "y", drop=["odd"]).schema.columns) == {"x", "y"}


def test_a_schema_types_values_in_quotes_and_ignores_other_keys(file, tmp_path):
    rows = [{"odd": n or [1], "x": f"{n / 4}" if n else " ", "y": str(n % 3 == 0)} for n in range(20)]
    schema = file("fields:\n  x: {type: number}\n  y: {type: boolean, mask: true}\n", "schema.yaml")
    model = relflow_tools.fit(file(json.dumps(rows), "a.json"), schema=schema, out=tmp_path / "m.relflow", max_epochs=1)
    assert model.input_schema(targets=True).types == [pa.float64(), pa.bool_()]
