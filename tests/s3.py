"""moto's S3 server on loopback, which notes each request and can refuse, cut or stall some."""

import json
import os
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

SECRET = "hunter2/secret"


class Store:
    """The server, in a process of its own. `environment` keeps every client to it, and away from any cloud."""

    def __init__(self, folder):
        self.log, self.fault, self.buckets = folder / "requests", folder / "fault", 0
        self.log.touch()
        command = [sys.executable, "-P", __file__, str(folder)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.endpoint = f"http://127.0.0.1:{int(self.process.stdout.readline())}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }

    def bucket(self):
        """The URL of a new one."""
        self.buckets += 1
        self._ask("PUT", url := f"s3://bucket{self.buckets}")
        return url

    def put(self, url, content):
        self._ask("PUT", url, content)

    def get(self, url):
        return self._ask("GET", url)

    def keys(self, bucket):
        """Those of its files."""
        found = [part.partition("<")[0] for part in self.get(bucket).decode().split("<Key>")[1:]]
        return [key for key in found if not key.endswith("/")]

    def _ask(self, method, url, content=None):
        headers = {"Authorization": "AWS tester:unchecked", "Content-Type": "application/octet-stream"}
        request = urllib.request.Request(f"{self.endpoint}/{url[5:]}", content, headers, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return answer.read()

    def requests(self):
        """The line and the bytes answered of each request since the last call."""
        lines = self.log.read_text().splitlines()
        self.log.write_text("")
        return [tuple(json.loads(line)) for line in lines]

    def fail(self, how, *words):
        """From now on "refuse", "cut" or "stall" the requests whose line has all these words."""
        self.fault.with_suffix(".met").unlink(missing_ok=True)
        self.fault.write_text(json.dumps([how, words]))

    def wait_for_fault(self, process):
        while not self.fault.with_suffix(".met").exists():
            assert process.poll() is None
            time.sleep(0.02)

    def mend(self):
        self.fault.unlink(missing_ok=True)

    def stop(self):
        self.process.communicate()


def _serve(folder):
    import logging

    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server
    from werkzeug.wrappers import Request, Response

    moto = create_backend_app("s3")

    @Request.application
    def app(request):
        line, fault = f"{request.method} {request.full_path}", folder / "fault"
        how, words = json.loads(fault.read_text()) if fault.exists() else (None, ())
        how = how if all(word in line for word in words) else None
        if how:
            fault.with_suffix(".met").touch()
        if how == "stall":
            threading.Event().wait()
        if how == "refuse":
            request.get_data()
            return Response("<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>", 403)
        answer = Response.from_app(moto, request.environ, buffered=True)
        with (folder / "requests").open("a") as log:
            print(json.dumps([line, len(answer.data)]), file=log)
        if how == "cut":
            answer.response = [answer.data[: len(answer.data) // 2]]
        return answer

    logging.disable()
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.port, flush=True)
    sys.stdin.read()  # It ends with the tests, however they end.
    os._exit(0)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
