"""What one request may cost, and how a request is turned away."""

from dataclasses import asdict, dataclass

import relflow as rf

_HIGHEST_MAX_DEPTH = 200


@dataclass(frozen=True)
class Limits:
    """Bounds on requests. Each worker applies them by itself.

    Attributes:
        max_bytes: The size of a body, and of what it expands to. A null counts as a byte.
        max_depth: How deep objects and lists may nest.
        max_rows: The records in one request, and in one batch.
        max_queue: The requests that have arrived whole and are not yet answered.
        timeout: Seconds that a client may take to send a request or to read an answer.
        max_connections: The open connections. `serve` applies it, and an application alone cannot.
        max_upload_bytes: The bytes of all bodies that are still arriving, and again of those that wait for an
            answer. It counts as at least `max_bytes`.
    """

    max_bytes: int = 2**23
    max_depth: int = 72
    max_rows: int = 1000
    max_queue: int = 256
    timeout: float = 30.0
    max_connections: int = 512
    max_upload_bytes: int = 2**27

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not value > 0:
                raise rf.SchemaError(f"--{name.replace('_', '-')} is {value}. Give a number above 0.")
        if self.max_depth > _HIGHEST_MAX_DEPTH:
            raise rf.SchemaError(f"--max-depth is {self.max_depth}. Give at most {_HIGHEST_MAX_DEPTH}.")

    def check_bytes(self, size: int) -> None:
        if size > self.max_bytes:
            raise RequestError(
                f"The body is, or expands to, more than {self.max_bytes:,} bytes. Send less, or raise --max-bytes.", 413
            )

    def check_uploads(self, size: int, holders: str) -> None:
        if size > (most := max(self.max_upload_bytes, self.max_bytes)):
            raise RequestError(f"{holders} hold more than {most:,} bytes. Try again, or raise --max-upload-bytes.", 503)

    def check_depth(self, depth: int) -> None:
        if depth > self.max_depth:
            raise RequestError(f"The body nests more than {self.max_depth} deep. Flatten it, or raise --max-depth.")

    def check_rows(self, rows: int) -> None:
        if rows > self.max_rows:
            raise RequestError(f"The body has more than {self.max_rows:,} records. Send fewer, or raise --max-rows.")


class RequestError(rf.DataError):
    """A refusal of one request, with its HTTP status."""

    def __init__(self, message: str, status: int = 422) -> None:
        super().__init__(message)
        self.status = status
