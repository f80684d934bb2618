"""One TLS connection, as frames and raw bytes. Only one thread at a time may use it, since OpenSSL allows no more."""

import contextlib
import json
import re
import socket
import ssl
import struct
from typing import Any

from sparsp_core.errors import InputError

ANSWER_SECONDS = 4  # for a connection, its handshake, and the answer to its first frame
STALL_SECONDS = 20  # for which weights on their way may stand still
_LENGTH = struct.Struct("<I")
_LARGEST_FRAME = 128 << 20


def parse_address(text: str, what: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+))\s*:\s*([0-9]{1,5})", text.strip())
    if not found or int(found[3]) > 65535:
        raise InputError(f"{what} is {text!r}. Write it as HOST:PORT, such as 192.168.1.20:8190.")
    return found[1] or found[2], int(found[3])


class Line:
    """Every failure is an OSError."""

    def __init__(self, connection: ssl.SSLSocket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = connection
        self.own_address: str = connection.getsockname()[0]

    @classmethod
    def dial(cls, address: tuple[str, int], tls: ssl.SSLContext) -> "Line":
        with socket.create_connection(address, ANSWER_SECONDS) as plain:
            return cls(tls.wrap_socket(plain))

    def wait_at_most(self, seconds: float | None) -> None:
        """For any one byte, from now on."""
        self._connection.settimeout(seconds)

    def pour(self, data: Any) -> None:
        self._connection.sendall(data)

    def fill(self, buffer: Any) -> None:
        rest = memoryview(buffer)
        while len(rest):
            if not (count := self._connection.recv_into(rest)):
                raise ConnectionResetError("the connection was closed")
            rest = rest[count:]

    def write(self, frame: bytes) -> None:
        self.pour(_LENGTH.pack(len(frame)) + frame)

    def read(self) -> bytes:
        self.fill(opening := bytearray(_LENGTH.size))
        if (length := _LENGTH.unpack(opening)[0]) > _LARGEST_FRAME:
            raise ConnectionError(f"a frame of {length} bytes")
        self.fill(frame := bytearray(length))
        return bytes(frame)

    def tell(self, **values: Any) -> None:
        self.write(json.dumps(values).encode())

    def beat(self) -> None:
        """Show that this end is alive. It is an empty frame."""
        self.write(b"")

    def hear(self) -> dict[str, Any]:
        return json.loads(next(filter(None, iter(self.read, None))))

    def cut(self) -> None:
        """Any thread may call this. The one that uses the line then fails, and closes it."""
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._connection, socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()
