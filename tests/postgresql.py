"""A real PostgreSQL for tests."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager

import psycopg
from psycopg.rows import dict_row

PASSWORD = "hunter2secret"


class Server:
    """A PostgreSQL of our own, which listens on a Unix socket alone."""

    def __init__(self, programs, folder):
        self.programs, self.folder, self.user = programs, folder, []
        if os.geteuid() == 0:
            shutil.chown(folder, "postgres")
            self.user = [shutil.which("runuser") or "/usr/sbin/runuser", "-u", "postgres", "--"]
        self.dsn = f"host={folder} port=5432 user=relflow dbname=postgres password={PASSWORD}"
        self.run("initdb", "--auth=trust", "--username=relflow", "--no-sync", "--no-locale", "--encoding=UTF8")
        self.start()

    def run(self, program, *arguments):
        command = [*self.user, self.programs / program, "-D", self.folder / "data", *arguments]
        subprocess.run(command, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        self.run("pg_ctl", "start", "-l", self.folder / "log", "-o", f"-F -h '' -p 5432 -k {self.folder}")

    def stop(self):
        self.run("pg_ctl", "stop", "--mode=fast")

    def query(self, statement):
        with psycopg.connect(self.dsn, autocommit=True, row_factory=dict_row) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    @contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def stalled(self):
        sessions = self.query("SELECT pid FROM pg_stat_activity WHERE application_name != ''")
        leader = int((self.folder / "data" / "postmaster.pid").read_text().split()[0])
        pids = [*(row["pid"] for row in sessions), leader]
        try:
            for pid in pids:
                os.kill(pid, signal.SIGSTOP)
            yield
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGCONT)
