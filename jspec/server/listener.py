"""The socket that the server listens on."""

import os
import socket

from jspec.runtime.validation import check_integer
from jspec.server.access import is_loopback

BACKLOG = 2048


def listen(host: str, port: int, has_keys: bool) -> socket.socket:
    """Connections that come before the model is ready wait in the socket's backlog."""
    check_integer("port", port, 0, 65_535)
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        raise ValueError(f"--host {host!r} is no address ({error}): give one such as 127.0.0.1") from None
    family, *_, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
    if not has_keys and not is_loopback(str(address[0])):
        raise ValueError(
            f"other machines could reach --host {host}, so it needs a key: set JSPEC_API_KEY, or --api-key"
        )
    try:
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise OSError(f"cannot listen on {host}, port {port} ({cause}): choose another --port or --host") from None
    # Connections inherit this. Without it, a stream's small chunks would wait for each other's acknowledgements.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if listener.family == socket.AF_INET6:
        host = f"[{host}]"
    return f"http://{host}:{port}"
