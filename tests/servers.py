"""Real servers on loopback."""

import os
import re
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import anyrec

CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "dummy-key-id",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_PROXY": "127.0.0.1",
}
PAGE = (200, b"<!doctype html><p>Please sign in", {"Content-Type": "text/html; charset=utf-8"})
DENIED = (403,)
MOTO = Path(sys.prefix, "moto/bin/moto_server")


@contextmanager
def s3_server():
    """moto's, which `make test` installs. Gives the environment variables that lead to it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [MOTO, "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, env=os.environ | CREDENTIALS, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield CREDENTIALS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
        finally:
            server.kill()


class Files(BaseHTTPRequestHandler):
    """Serves ranges of a folder's files. Each reply to a read takes the server's next fault, if it has one.

    The server's `answer(request, path)` may give a status, a body and headers to send instead.
    """

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        path = self.server.root / unquote(urlsplit(self.path).path).lstrip("/")
        self.server.targets.append(self.path)
        answer = self.server.answer(self, path)
        if answer is not None:
            return self.send(*answer)
        start, end = map(int, re.findall(r"\d+", self.headers["Range"]))
        self.server.ranges.append((path.name, start, end))
        faults = self.server.faults
        fault = self.server.always or (faults.popleft() if faults and end else None)
        if isinstance(fault, int) or not path.is_file():
            return self.send_error(fault if isinstance(fault, int) else 404)
        whole = path.read_bytes()
        start, end = (0, end - start) if fault == "another range" else (start, end)
        body = whole if fault == "no ranges" else whole[start : end + 1 - (fault == "short")]
        self.send_response(200 if fault == "no ranges" else 206)
        if fault != "no ranges":
            self.send_header("Content-Range", f"bytes {start}-{end}/{len(whole)}")
        self.send_header("Content-Type", self.server.content_type)
        self.send_header("ETag", f'"{hash(whole)}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:1] if fault == "hang up" else body)
        self.close_connection = fault == "hang up"

    def send(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    content_type = "application/octet-stream"

    def answer(self, request, path):
        """Once `silent` is set, requests set `stalled` and get no reply."""
        if self.silent.is_set():
            self.stalled.set()
            self.over.wait()

    def handle_error(self, *_):
        """Clients hang up on replies that they do not want."""


@contextmanager
def http_server(root):
    with Server(("127.0.0.1", 0), Files) as server:
        server.root, server.ranges, server.faults, server.always = root, [], deque(), None
        server.targets = []
        server.silent, server.stalled, server.over = (threading.Event() for _ in range(3))
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.over.set()
        server.shutdown()


def stalled_loop(url, server):
    """Return a loader's iterator that has given a batch, while its threads wait for the second ten samples."""
    ds = anyrec.open(url)
    fetch = ds.source.fetch

    def fetch_until_silence(positions, *arguments):
        if positions[0] >= 10:
            server.silent.set()
        return fetch(positions, *arguments)

    ds.source.fetch = fetch_until_silence
    batches = iter(anyrec.Loader(ds, 1, window_bytes=20 * ds.source.cost.sample_bytes))
    next(batches)
    assert server.stalled.wait(15)
    return batches
