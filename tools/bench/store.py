"""An S3 server on the loopback address, and links to it of a limited speed."""

from __future__ import annotations

import contextlib
import http.client
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

_HOST = "127.0.0.1"
_CHUNK = 2**16
BUCKET = "bench"


def variables(port: int) -> dict[str, str]:
    """With these, no client looks for keys or a server anywhere else."""
    keys = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "dummy")
    files = dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
    endpoints = dict.fromkeys(("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"), f"http://{_HOST}:{port}")
    others = {"AWS_DEFAULT_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
    return keys | files | endpoints | others | dict.fromkeys(("NO_PROXY", "no_proxy"), _HOST)


@contextlib.contextmanager
def serving() -> Iterator[int]:
    """moto, with a bucket. Yields its port."""
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", _HOST, "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not _has_made_bucket(port):
                if server.poll() is not None:
                    raise RuntimeError("moto has not started. Run pip install '.[bench]'.")
                time.sleep(0.2)
            yield port
        finally:
            server.kill()


def _has_made_bucket(port: int) -> bool:
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection(_HOST, port)) as connection:
        connection.request("PUT", f"/{BUCKET}")
        return connection.getresponse().status == 200
    return False


class Link:
    """A proxy. All its connections together send `speed` bytes a second at most, and it counts what they fetch."""

    def __init__(self, server_port: int, speed: float) -> None:
        self._server_port, self._speed, self._lock = server_port, speed, threading.Lock()
        self._listener = socket.create_server((_HOST, 0))
        self.port: int = self._listener.getsockname()[1]
        self.fetched, self._free_at = 0, 0.0
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection((_HOST, self._server_port))
                for source, target, is_sent in ((*ends, True), (ends[1], ends[0], False)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=(source, target, is_sent), daemon=True).start()

    def _carry(self, source: socket.socket, target: socket.socket, is_sent: bool) -> None:
        with contextlib.suppress(OSError):
            while chunk := source.recv(_CHUNK):
                with self._lock:
                    self.fetched += 0 if is_sent else len(chunk)
                    if is_sent:  # A little credit, so that a sleep which overruns costs no speed.
                        self._free_at = max(self._free_at, time.monotonic() - 0.01) + len(chunk) / self._speed
                    pause = self._free_at - time.monotonic() if is_sent else 0
                time.sleep(max(pause, 0))
                target.sendall(chunk)
            target.shutdown(socket.SHUT_WR)
