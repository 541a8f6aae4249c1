"""What names a database: a file or a server, perhaps from the environment, and its password kept out of sight."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

import relflow as rf

#: Without a limit, libpq waits for a silent host as long as the system does, which is minutes.
CONNECT_SECONDS = 10
MALFORMED = (
    "is not a connection string for PostgreSQL. Write postgresql://user:password@host/database, with signs such as "
    "@, / and % in the password percent-encoded, or name a SQLite or DuckDB file."
)

_VARIABLE = re.compile(r"\$\{(\w+)\}")
#: As SQLAlchemy writes it: three slashes, and then a relative or an absolute path. Options may hold a password.
_FILE_URL = re.compile(r"(?is)(?:sqlite3?|duckdb)(?:\+\w+)?:///([^?]+)(?:\?.*)?")
_SUFFIXES = {".sqlite": "sqlite", ".sqlite3": "sqlite", ".duckdb": "duckdb", ".ddb": "duckdb"}
_SERVER = re.compile(
    r"(?is)://|:[^\\]*@|(password|pwd)\s*=|^\s*(host|hostaddr|port|dbname|user|service|ssl\w+)\s*=|^\w+\s*=\S*\s+\w+\s*="
)
# Stricter than libpq, which takes what follows a bare @ or / in a password for a host, looks it up, and quotes it.
_URL = re.compile(
    r"(?P<scheme>postgres(?:ql)?://)(?![^/]*\?[\w%]+=[^/]*@)(?:(?P<user>[^:@/]*)(?::(?P<password>[^@/]*))?@)?"
    r"(?P<place>(?:\[[^\]]*\]|[^:@/?\[]|:(?:\d+|\$\{\w+\})(?![^,/?]))*(?:/[^@?]*)?)"
    r"(?:\?(?P<options>(?:[\w%]+=[^&]*(?:&|\Z))*))?"
)
_PAIR = re.compile(r"(?s)\s*(\w+)\s*=\s*('(?:\\.|[^\\'])*'|(?!')(?:\\.|[^\\\s])*+)")
#: The options that say where the data is. Any other may be a secret.
_SHOWN = ("host", "hostaddr", "port", "dbname", "user", "service")


def expanded(database: str) -> str:
    """With the environment's value in place of each `${NAME}`."""
    for name in _VARIABLE.findall(database):
        if not os.environ.get(name, "").strip():
            raise rf.SchemaError(f"The environment variable {name}, which names a database, is not set. Set it.")
    return _VARIABLE.sub(lambda found: os.environ[found[1]], database).strip()


def database_file(database: str, folder: Path) -> Path | None:
    """The SQLite or DuckDB file that `database` names, or None for a server."""
    text = expanded(database)
    if url := _FILE_URL.fullmatch(text):
        text = unquote(url[1])
    elif _SERVER.search(text):
        return None
    return folder / os.path.expanduser(text)  # noqa: PTH111 (Path.expanduser may raise.)


def file_kind(database: str) -> str | None:
    """Whether the name says "sqlite" or "duckdb", by its scheme or its suffix."""
    text = expanded(database).lower()
    return text[:6] if _FILE_URL.fullmatch(text) else _SUFFIXES.get(Path(text).suffix)


def names_database(text: str) -> bool:
    """Whether a destination is surely a database, and no other file or URL."""
    known = _FILE_URL.fullmatch(text) or re.match(r"postgres(ql)?://", text)
    return bool(known) or Path(text).suffix.lower() in (*_SUFFIXES, ".db")


def without_password(database: str) -> str:
    """The form to print or store. `${NAME}` stays as it is, and nothing is kept of a string that cannot be parsed."""
    text = database.strip()
    if url := _FILE_URL.fullmatch(text):
        return unquote(url[1])
    if not _SERVER.search(text):
        return database
    if (options := _options(text)) is None:
        return "***"
    shown = [f"{key}={value}" for key, value in options if key in _SHOWN]
    if url := _URL.fullmatch(text):
        user = f"{url['user']}@" if url["user"] else ""
        return f"{url['scheme']}{user}{url['place']}{'?' * bool(shown)}{'&'.join(shown)}"
    return " ".join(shown) or "***"


def for_libpq(database: str) -> str:
    """The whole connection string, with a time limit unless it has its own. It must not be shown."""
    text = expanded(database)
    if (options := _options(text)) is None:
        raise rf.SchemaError(f"The database {without_password(database)} {MALFORMED}")
    # Of an option that is given twice, libpq takes the last.
    limit = [] if "PGCONNECT_TIMEOUT" in os.environ else [f"connect_timeout={CONNECT_SECONDS}"]
    settings = [*limit, *map("=".join, options), "client_encoding=UTF8"]
    url = _URL.fullmatch(text)
    return f"{text[: url.end('place')]}?{'&'.join(settings)}" if url else " ".join(settings)


def concealed(message: str, database: str) -> str:
    """A library's message, with no password in it."""
    text = expanded(database)
    url = _URL.fullmatch(text)
    secrets = [value for key, value in _options(text) or () if "password" in key]
    secrets += [url["password"] or ""] if url else []
    spellings = {form for each in secrets for form in (each, unquote(each), re.sub(r"\\(.)|'", r"\1", each)) if form}
    for spelling in sorted(spellings, key=len, reverse=True):
        message = message.replace(spelling, "***")
    return message


def reason_of(error: Exception, database: str) -> str:
    """The first line of a driver's message, with no password in it."""
    reason = re.sub(r"^\w+: \[(libpq|SQLite)\] |^[A-Z_]+: ", "", concealed(str(error), database))
    return reason.partition("\n")[0][:300].rstrip(". ")


def _options(text: str) -> list[tuple[str, str]] | None:
    """The keys and values, the values as they are written; None if the string is malformed."""
    if url := _URL.fullmatch(text):
        return [(unquote(key), value) for key, value in re.findall(r"([^&=]+)=([^&]*)", url["options"] or "")]
    options, end = [], 0
    while found := _PAIR.match(text, end):
        options.append((found[1], found[2] or "''"))
        end = found.end()
    # A URL as the value of dbname, or a semicolon between options, would hide a password in what is shown.
    hidden = any(key in _SHOWN and re.search("://|;", value) for key, value in options)
    return None if hidden or end < len(text) else options
