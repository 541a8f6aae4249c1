import sqlite3

import pytest


@pytest.fixture(autouse=True)
def unsynced_sqlite(monkeypatch):
    """Embedded Qdrant commits each point by itself, and SQLite would wait for the disk every time."""
    connect = sqlite3.connect

    def unsynced(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.execute("PRAGMA synchronous = OFF")
        return connection

    monkeypatch.setattr(sqlite3, "connect", unsynced)
