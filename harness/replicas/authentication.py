"""CURVE by itself encrypts for any client. This makes a socket admit only one."""

import hmac
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import zmq


@dataclass(frozen=True)
class _OneKey:
    public_key: bytes

    def callback(self, _domain: str, key: bytes) -> bool:
        return hmac.compare_digest(key, self.public_key)


@contextmanager
def admitting_only(context: zmq.Context[Any], public_key: bytes) -> Iterator[None]:
    """Covers the context's CURVE sockets. Enter it before binding: with no authenticator, ZeroMQ admits all."""
    from zmq.auth.thread import ThreadAuthenticator

    authenticator = ThreadAuthenticator(context)
    authenticator.configure_curve_callback("*", _OneKey(public_key))
    authenticator.start()
    try:
        yield
    finally:
        authenticator.stop()
