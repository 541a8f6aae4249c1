"""Where a node sits in a schema."""

from typing import Self

from relflow.errors import SchemaError


class Address(str):
    """A path of field names, written as a JSON Pointer: `Address("orders", "sku") == "/orders/sku"`.

    An address is that string, so either one finds an entry in a mapping keyed by the other.
    """

    __slots__ = ()

    def __new__(cls, *names: str) -> Self:
        escaped = (name.replace("~", "~0").replace("/", "~1") for name in names)
        return super().__new__(cls, "/" + "/".join(escaped))

    def __getnewargs__(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.names

    @classmethod
    def parse(cls, text: str) -> Self:
        """The address that prints as `text`."""
        if not text.startswith("/"):
            raise SchemaError(f"{text!r} is not an address. An address starts with a slash: '/{text}'.")
        return str.__new__(cls, text)

    @property
    def names(self) -> tuple[str, ...]:
        """The field names from the root down. The root has none."""
        if self == "/":
            return ()
        return tuple(name.replace("~1", "/").replace("~0", "~") for name in self[1:].split("/"))

    def child(self, name: str) -> "Address":
        """The address of the field `name` under this one."""
        return Address(*self.names, name)
