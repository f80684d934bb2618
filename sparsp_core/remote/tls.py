"""A machine's key file, and the TLS connections in which both ends prove that they have it."""

import contextlib
import datetime
import json
import os
import re
import socket
import ssl
import struct
import sys
from pathlib import Path
from typing import Any

from sparsp_core.errors import InputError


def write(path: Path) -> None:
    try:
        from cryptography import x509
        from cryptography.hazmat.primitives import serialization
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    except ImportError:
        raise InputError(
            f'Making a key file needs one more package. Run: "{sys.executable}" -m pip install cryptography'
        ) from None
    key, name = Ed25519PrivateKey.generate(), x509.Name.from_rfc4514_string("CN=SparSP")
    # It never expires, so a wrong clock cannot lock its owner out.
    always = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 1, 1)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *always)
    pem = serialization.Encoding.PEM
    content = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    content += certificate.sign(key, None).public_bytes(pem)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "xb", opener=lambda file, flags: os.open(file, flags, 0o600)) as file:
        file.write(content)


def context(path: Path, *, serving: bool) -> ssl.SSLContext:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if serving else ssl.PROTOCOL_TLS_CLIENT)
    tls.minimum_version, tls.check_hostname, tls.verify_mode = ssl.TLSVersion.TLSv1_3, False, ssl.CERT_REQUIRED
    if serving:
        tls.num_tickets = 0
    try:
        tls.load_cert_chain(path, password="")
        tls.load_verify_locations(path)
    except ssl.SSLError:
        raise InputError(f"{path} is not a key file that serve wrote. Copy that file whole, as it is.") from None
    except OSError as error:
        raise InputError(f"The key file {path} cannot be read: {error.strerror}.") from None
    return tls


ANSWER_SECONDS = 4  # for a connection, its handshake, and the answer to its first frame
STALL_SECONDS = 20  # for which weights on their way may stand still
_LENGTH = struct.Struct("<I")
_LARGEST_FRAME = 128 << 20


def parse_address(text: str, what: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+))\s*:\s*([0-9]{1,5})", text.strip())
    if not found or int(found[3]) > 65535:
        raise InputError(f"{what} is {text!r}. Write it as HOST:PORT, such as 192.168.1.20:8190.")
    return found[1] or found[2], int(found[3])


class TlsSocket:
    """A TLS socket that carries frames, JSON and raw bytes. Every failure is an OSError."""

    def __init__(self, connection: ssl.SSLSocket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = connection
        self.own_address: str = connection.getsockname()[0]

    @classmethod
    def dial(cls, address: tuple[str, int], tls: ssl.SSLContext) -> "TlsSocket":
        with socket.create_connection(address, ANSWER_SECONDS) as plain:
            return cls(tls.wrap_socket(plain))

    def wait_at_most(self, seconds: float | None) -> None:
        """Sets the timeout for each later read or write."""
        self._connection.settimeout(seconds)

    def send_bytes(self, data: Any) -> None:
        self._connection.sendall(data)

    def fill(self, buffer: Any) -> None:
        rest = memoryview(buffer)
        while len(rest):
            if not (count := self._connection.recv_into(rest)):
                raise ConnectionResetError("the connection was closed")
            rest = rest[count:]

    def write(self, frame: bytes) -> None:
        self.send_bytes(_LENGTH.pack(len(frame)) + frame)

    def read(self) -> bytes:
        self.fill(opening := bytearray(_LENGTH.size))
        if (length := _LENGTH.unpack(opening)[0]) > _LARGEST_FRAME:
            raise ConnectionError(f"a frame of {length} bytes")
        self.fill(frame := bytearray(length))
        return bytes(frame)

    def send_json(self, **values: Any) -> None:
        self.write(json.dumps(values).encode())

    def beat(self) -> None:
        """Sends an empty frame, which shows that this end is alive."""
        self.write(b"")

    def recv_json(self) -> dict[str, Any]:
        return json.loads(next(filter(None, iter(self.read, None))))

    def cut(self) -> None:
        """Shuts the socket down, from any thread. The thread that uses it then fails, and closes it."""
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._connection, socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()
