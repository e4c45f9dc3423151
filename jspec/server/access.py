"""Who may use the server: the holders of its keys, or without keys, programs on this machine."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Iterable, Mapping

from jspec.protocol.errors import ProtocolError

KEY = re.compile(r"[!-~]+")  # what a header can carry
HOST_HEADER = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:]+))(?::\d+)?")


class Access:
    """`host` is the name that the server was told to listen on."""

    def __init__(self, keys: Iterable[str] = (), host: str = "localhost") -> None:
        keys = list(dict.fromkeys(keys))
        if not all(KEY.fullmatch(key) for key in keys):
            raise ValueError("an API key is empty, or has a space or a character outside ASCII: choose another")
        self._digests = [_digest(key) for key in keys]
        self._local_names = {"localhost", host.lower()}

    @property
    def has_keys(self) -> bool:
        return bool(self._digests)

    def caller(self, headers: Mapping[str, str]) -> int:
        """The number of the caller's key, from 1, or 0 on a server without keys. Raises if the caller is refused."""
        if not self.has_keys:
            self._check_host(headers.get("host", ""))
            return 0
        scheme, _, key = headers.get("authorization", "").partition(" ")
        # Digests have one length, and all are compared, so the time taken says nothing of any key.
        offered = _digest(key.strip())
        matches = [hmac.compare_digest(offered, digest) for digest in self._digests]
        if scheme.lower() != "bearer" or not any(matches):
            message = "the API key is missing or wrong: send it as the header `Authorization: Bearer KEY`"
            raise ProtocolError(message, status=401, code="invalid_api_key")
        return matches.index(True) + 1

    def _check_host(self, header: str) -> None:
        """A web page can point a name of its own at loopback, but its requests then carry that name."""
        parts = HOST_HEADER.fullmatch(header.lower())
        name = "" if parts is None else parts["ipv6"] or parts["name"]
        if name not in self._local_names and not is_loopback(name):
            message = "without an API key the server answers only to localhost: use that name, or start it with a key"
            raise ProtocolError(message, status=403, code="invalid_host")


def cache_salt(caller: int, callers_salt: str | None) -> str:
    """The caller's own salt comes after the colon, so it cannot give another key's."""
    return f"{caller}:{callers_salt or ''}"


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
