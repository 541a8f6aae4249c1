"""What one request, and a model's spec, may take. docs/tools/live.md states these."""

#: In all tables of a request together.
ROWS = 100_000
#: Of a request's values, and again of its records.
BYTES = 100 * 10**6
#: For each request. The first includes the planning.
SECONDS = 20.0
#: Beyond what the process that builds records has when it starts.
MEMORY = 10**9
#: Of the spec with its tables' types, as JSON.
SPEC_BYTES = 2 * 10**6
TABLES = 100
