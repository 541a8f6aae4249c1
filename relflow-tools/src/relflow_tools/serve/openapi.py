"""The OpenAPI description of one model."""

from typing import Any

import pyarrow as pa
from pydantic.json_schema import GenerateJsonSchema

import relflow as rf
from relflow_tools.serve import ipc
from relflow_tools.serve.forms import example, is_list, plain, record_form
from relflow_tools.serve.predictor import JSON, Predictor

_REFUSALS = {
    401: "The bearer token is missing or wrong.",
    408: "The body did not arrive in time.",
    413: "The body is too large.",
    415: "The body is neither JSON nor Arrow.",
    422: "The body does not fit the model, nests too deep or has too many records.",
    503: "The queue is full, or there are too many connections or unfinished uploads.",
}


def describe(predictor: Predictor, raw_rows: dict[str, Any] | None, guarded: bool) -> dict[str, Any]:
    """`raw_rows` is the JSON Schema of a body for /score, if the model takes any."""
    record, (sample, output) = _named("Record"), _trial(predictor)
    many = {"type": "array", "items": record, "maxItems": predictor.limits.max_rows}
    bodies = [record, many] if "records" in predictor.fields else [record, many, _object("records", many)]
    arrow = {name: {"schema": {"type": "string", "format": "binary"}} for name in (ipc.STREAM, ipc.FILE)}
    answer = _object("predictions", {"type": "array", "items": _named("Prediction")})
    refusal = {JSON: {"schema": _object("detail", {"type": "string"})}}
    refusals = {str(status): {"description": text, "content": refusal} for status, text in _REFUSALS.items()}
    predict = {
        "summary": "One prediction for each record, in order",
        "requestBody": {"required": True, "content": {JSON: {"schema": {"anyOf": bodies}, "example": sample}, **arrow}},
        "responses": {
            "200": {"description": "The predictions.", "content": {JSON: {"schema": answer}, **arrow}},
            **refusals,
        },
    }
    paths = {"/predict": {"post": predict}}
    if raw_rows is not None:
        from relflow_tools.live import notes

        noted = answer | {"properties": answer["properties"] | {"notes": notes.FORM}}
        scored = {"description": "The predictions.", "content": {JSON: {"schema": noted}, **arrow}}
        score = {
            "summary": "Builds records from the rows of flat tables, and gives each one's keys and prediction",
            "requestBody": {"required": True, "content": {JSON: {"schema": raw_rows}}},
            "responses": {"200": scored, **refusals},
        }
        paths["/score"] = {"post": score}
    forms = {"Record": predictor.reader.form, "Prediction": record_form(_in_seconds(plain(pa.struct(output))))}
    return {
        "openapi": "3.1.0",
        "info": {"title": "relflow", "version": rf.__version__},
        "security": [{"token": []}] if guarded else [],
        "paths": {
            **paths,
            "/health": {"get": {"security": [], "responses": {"200": {"description": "The model is ready."}}}},
            "/metrics": {"get": {"responses": {"200": {"description": "Metrics for Prometheus."}}}},
        },
        "components": {
            "schemas": {name: _Describer().generate_inner(form) for name, form in forms.items()},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


class _Describer(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> dict[str, Any]:
        """An absent member is null, which its type already allows."""
        return self.generate_inner(schema["schema"])


def _trial(predictor: Predictor) -> tuple[dict[str, Any], pa.Schema]:
    """An example that the model accepts, and the columns that it answers with. This also warms the model up."""
    reader = predictor.exact
    filled, blank = example(reader.type), example(reader.type, only=())
    for sample, rows in ((filled, [filled]), (blank, [blank]), (filled, [])):
        try:
            return sample, predictor.predict(reader.table(reader.checked(rows))).schema
        except rf.DataError:
            if not rows and not predictor.alone:
                raise
    # Steps may need values that only their author knows.
    return filled, pa.schema([])


def _in_seconds(datatype: pa.DataType) -> pa.DataType:
    """A plain type as answers have it. A request may spell a duration as text, but an answer never does."""
    if pa.types.is_struct(datatype):
        return pa.struct({each.name: _in_seconds(each.type) for each in datatype})
    if pa.types.is_map(datatype):
        return pa.map_(_in_seconds(datatype.key_type), _in_seconds(datatype.item_type))
    if is_list(datatype):
        return pa.list_(_in_seconds(datatype.value_type), getattr(datatype, "list_size", -1))
    return pa.float64() if pa.types.is_duration(datatype) else datatype


def _named(name: str) -> dict[str, Any]:
    return {"$ref": f"#/components/schemas/{name}"}


def _object(name: str, member: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": {name: member}, "required": [name]}
