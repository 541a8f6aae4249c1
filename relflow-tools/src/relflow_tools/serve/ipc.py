"""Arrow bodies. What one would expand to is bounded before it is expanded."""

import struct

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relflow_tools.serve.forms import is_list
from relflow_tools.serve.limits import Limits, RequestError

STREAM = "application/vnd.apache.arrow.stream"
FILE = "application/vnd.apache.arrow.file"

_MAGIC = b"ARROW1"


def read(body: bytes, limits: Limits) -> tuple[pa.Table, int]:
    """The table, and the size that it expands to."""
    # A file holds a stream. Reading that, and not the footer, reads just the messages that were measured.
    stream = body.removeprefix(_MAGIC).lstrip(b"\0") if body.startswith(_MAGIC) else body
    try:
        size = 0
        for message in pa.ipc.MessageReader.open_stream(stream):
            size += _declared_size(message)
            limits.check_bytes(size)
        table = pa.ipc.open_stream(stream).read_all()
        limits.check_rows(len(table))
        if len(set(table.column_names)) < table.num_columns:
            raise RequestError(f"The columns {table.column_names!r:.300} repeat a name. Give each once.")
        table.validate()
        for name, column in zip(table.column_names, table.columns, strict=True):
            for chunk in column.chunks:
                size += _shared_size(chunk, name, 2, limits)
                limits.check_bytes(size)
        table.validate(full=True)
    except RequestError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError, struct.error) as error:
        raise RequestError(f"The body is not a valid Arrow stream or file ({error!s:.300}).") from None
    return table, size


def write(table: pa.Table, media_type: str) -> bytes:
    sink = pa.BufferOutputStream()
    with (pa.ipc.new_file if media_type == FILE else pa.ipc.new_stream)(sink, table.schema) as writer:
        # A slice shares its buffers with the answers to other requests, and take() copies.
        writer.write_table(table.take(np.arange(len(table))))
    return bytes(sink.getvalue())


def _declared_size(message: pa.ipc.Message) -> int:
    """A message's bytes once decompressed, or its number of values if that is more, since nulls take no bytes.

    pyarrow allocates whatever a message declares, and does not show it. The slots are those of Arrow's Message.fbs.
    """
    if message.metadata_version != pa.ipc.MetadataVersion.V5:
        raise ValueError("it is in a format older than Arrow 1.0")
    if message.type not in ("record batch", "dictionary"):
        return 0
    header = message.metadata.to_pybytes()
    batch = _follow(header, struct.unpack_from("<I", header)[0], 2)
    if message.type == "dictionary":
        batch = _follow(header, batch, 1)
    values, size = sum(length for length, _ in _pairs(header, _follow(header, batch, 1))), 0
    for offset, length in _pairs(header, _follow(header, batch, 2)):
        compressed = length and _follow(header, batch, 3)
        size += max(length, struct.unpack_from("<q", message.body, offset)[0]) if compressed else length
    return max(values, size)


def _follow(header: bytes, table: int, slot: int) -> int:
    """Where a slot of a FlatBuffers table points, or 0 if it is absent."""
    slots = table - struct.unpack_from("<i", header, table)[0]
    if 4 + 2 * slot >= struct.unpack_from("<H", header, slots)[0]:
        return 0
    field = struct.unpack_from("<H", header, slots + 4 + 2 * slot)[0]
    return int(field and table + field + struct.unpack_from("<I", header, table + field)[0])


def _pairs(header: bytes, vector: int) -> list[tuple[int, int]]:
    count = struct.unpack_from("<I", header, vector)[0] if vector else 0
    return list(struct.iter_unpack("<QQ", header[vector + 4 : vector + 4 + 16 * count]))


def _shared_size(array: pa.Array, name: str, depth: int, limits: Limits) -> int:
    """The bytes that dictionaries and views stand for, where many values can point to one long text."""
    datatype = array.type
    if isinstance(array, pa.ExtensionArray):
        return _shared_size(array.storage, name, depth, limits)
    if pa.types.is_struct(datatype) or is_list(datatype) or pa.types.is_map(datatype):
        limits.check_depth(depth + 1)
        parts = map(array.field, range(datatype.num_fields)) if pa.types.is_struct(datatype) else [array.values]
        return sum(_shared_size(part, name, depth + 1, limits) for part in parts)
    values = array.dictionary if pa.types.is_dictionary(datatype) else array
    if values.type.num_fields or isinstance(values, pa.DictionaryArray | pa.ExtensionArray):
        raise RequestError(f"The column {name!r:.80} holds {datatype!s:.200}. Send plain lists, structs and values.")
    if not len(values):
        return 0
    if values.type in (pa.string_view(), pa.binary_view()):
        lengths = np.frombuffer(values.buffers()[1], np.uint32, 4 * len(values), 16 * values.offset)[::4]
    elif values is array:
        return 0
    elif values.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        lengths = pc.binary_length(values).fill_null(0).to_numpy()
    else:
        return int(len(array) * (values.nbytes // len(values)))
    used = 0 if values is array else pc.sum(pa.array(lengths, pa.int64()).take(array.indices)).as_py() or 0
    return abs(int(lengths.sum())) + abs(int(used))
