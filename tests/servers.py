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
from urllib.parse import urlsplit

CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "dummy-key-id",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_PROXY": "127.0.0.1",
}


@contextmanager
def s3_server():
    """moto's, which `make test` installs. Gives the environment variables that lead to it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.prefix, "moto/bin/moto_server"), "-H", "127.0.0.1", "-p", str(port)]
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
    """Serves ranges of a folder's files. Each reply to a read takes the server's next fault, if it has one."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        path = self.server.root / urlsplit(self.path).path.lstrip("/")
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
        self.send_header("ETag", f'"{hash(whole)}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:1] if fault == "hang up" else body)
        self.close_connection = fault == "hang up"

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """Clients hang up on replies that they do not want."""


@contextmanager
def http_server(root):
    with Server(("127.0.0.1", 0), Files) as server:
        server.root, server.ranges, server.faults, server.always = root, [], deque(), None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
