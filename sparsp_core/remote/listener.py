"""Accepts the `serve` command's sockets. It reads nothing beyond TLS's handshake until a peer has proved the key."""

import contextlib
import logging
import socket
import ssl
import threading
from collections.abc import Callable

from sparsp_core.remote.tls import ANSWER_SECONDS, TlsSocket

_HANDSHAKES = 64  # handshakes at one time. A further one ends the oldest, so silent peers cannot keep the owner out


class Listener:
    def __init__(self, address: tuple[str, int], tls: ssl.SSLContext) -> None:
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self._listener, self._tls = socket.create_server(address, family=family), tls
        self._listener.settimeout(0.5)  # Windows lets Ctrl+C in only between waits
        self.port: int = self._listener.getsockname()[1]
        self._handshakes: list[ssl.SSLSocket] = []
        self._lock = threading.Lock()

    def serve_forever(self, admit: Callable[[TlsSocket], None]) -> None:
        """Accepts peers for ever. `admit` gets the socket of each that proves the key, on a thread of its own."""
        while True:
            with contextlib.suppress(OSError):  # nobody came, or left at once
                plain, (host, *_) = self._listener.accept()
                with plain:
                    plain.settimeout(ANSWER_SECONDS)  # which bounds a whole handshake
                    connection = self._tls.wrap_socket(plain, server_side=True, do_handshake_on_connect=False)
                with self._lock:
                    self._handshakes.append(connection)
                    if len(self._handshakes) > _HANDSHAKES:
                        with contextlib.suppress(OSError):
                            socket.socket.shutdown(self._handshakes.pop(0), socket.SHUT_RDWR)
                threading.Thread(target=self._greet, args=(connection, host, admit), daemon=True).start()

    def _greet(self, connection: ssl.SSLSocket, host: str, admit: Callable[[TlsSocket], None]) -> None:
        sock = None
        try:
            connection.do_handshake()
            sock = TlsSocket(connection)
        except OSError:
            logging.info("%s did not prove the key, and was turned away.", host)
        with self._lock, contextlib.suppress(ValueError):
            self._handshakes.remove(connection)
        if sock:
            admit(sock)
        else:
            connection.close()
