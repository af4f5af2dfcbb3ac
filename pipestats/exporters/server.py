"""An HTTP server for metrics. It needs no numpy, so `run` can start it before the script."""

from __future__ import annotations

import contextlib
import errno
import gzip
import logging
import os
import socket
import socketserver
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any

from pipestats import process
from pipestats.notices import warn

logger = logging.getLogger("pipestats")

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_LAST_PORT = 65535

_servers: dict[int, Server] = {}  # this process's open ones, by port


def listen(port: int, addr: str, text: Callable[[], bytes]) -> Server:
    """Answer each scrape with `text()`, from a thread."""
    if port and (rank := process.launched_rank()):
        port += rank.local
    if port > _LAST_PORT:
        raise ValueError(f"port, with the local rank added, must be 0 to {_LAST_PORT}, not {port}")
    if process.is_bootstrapping():  # a worker that imports the main module again: its parent serves
        return Server(port, None)
    try:
        family, *_, address = socket.getaddrinfo(addr, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise ValueError(f"addr must be an address or name of this host, not {addr!r}") from error
    if previous := _servers.get(port):
        previous.close()
    try:
        listener = _Listener(family, address, text)
    except OSError as error:
        advice = (
            "Stop the program that has it, or pass another port=; port=0 takes any free one, "
            "which server.port then gives."
            if error.errno == errno.EADDRINUSE
            else "Pass an addr= of this host, and a port= that this user may open."
        )
        message = f"pipestats can't serve on {addr}, port {port}: {error.strerror}. {advice}"
        raise OSError(error.errno, message) from None
    return Server(listener.socket.getsockname()[1], listener)


class Server(contextlib.AbstractContextManager["Server"]):
    """What `serve` returns. `port` is the port in use. It is a context manager."""

    def __init__(self, port: int, listener: _Listener | None) -> None:
        self.port = port
        self._listener = listener
        if listener:
            _servers[port] = self
            threading.Thread(
                target=listener.serve_forever, name="pipestats server", daemon=True
            ).start()

    def close(self) -> None:
        """Stop serving and free the port. It waits for no scraper."""
        listener, self._listener = self._listener, None
        if listener:
            _servers.pop(self.port, None)
            # On Linux this wakes the thread, and frees the port whoever has a copy of the socket.
            with contextlib.suppress(OSError):
                listener.socket.shutdown(socket.SHUT_RDWR)
            listener.shutdown()
            listener.server_close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<pipestats server on port {self.port}{'' if self._listener else ', closed'}>"


class _Handler(BaseHTTPRequestHandler):
    server: _Listener
    timeout = 30  # frees the thread of a scraper that hangs

    def do_GET(self) -> None:
        if self.path.partition("?")[0] not in ("/", "/metrics", "/metrics/"):
            self.send_error(404, "The metrics are at /metrics")
            return
        try:
            body = self.server.text()
        except Exception as error:  # such as from a user's own snapshot()
            if not self.server.warned:
                self.server.warned = True
                warn(f"pipestats can't answer a scrape: {error!r}")
            self.send_error(500, "The aggregator could not be read")
            return
        self.send_response(200)
        self.send_header("Content-Type", CONTENT_TYPE)
        if "gzip" in self.headers.get("Accept-Encoding", "").replace(" ", "").split(","):
            body = gzip.compress(body, 1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """The base class would print a line for every scrape."""


class _Listener(socketserver.ThreadingTCPServer):
    """Unlike prometheus-client's, it drops a silent client and looks no name up as it binds."""

    allow_reuse_address = os.name == "posix"  # on Windows that would take a busy port
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, family: int, address: Any, text: Callable[[], bytes]) -> None:
        self.address_family, self.text, self.warned = family, text, False
        super().__init__(address, _Handler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        logger.debug("a scrape from %s broke off", client_address, exc_info=True)


@process.after_fork
def _after_fork() -> None:
    # Only close the child's copy: a shutdown would hang here, or end the parent's serving.
    while _servers:
        server = _servers.popitem()[1]
        listener, server._listener = server._listener, None
        if listener:
            listener.socket.close()
