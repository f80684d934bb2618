"""The `serve` command's server. It offers this machine's devices to one ComfyUI at a time, and stores its weights."""

import contextlib
import logging
import queue
import secrets
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import Any

from sparsp_core.errors import InputError
from sparsp_core.remote import versions
from sparsp_core.remote.blob_cache import BlobCache
from sparsp_core.remote.channel import Channel
from sparsp_core.remote.tls import ANSWER_SECONDS, TlsSocket
from sparsp_core.transport.wiring import HOST

SILENT_SECONDS = 30  # of ComfyUI, whose threads may be held up while it loads a model
_BUSY = "is busy with another ComfyUI. It is free once that one's workers have ended."


class Connection:
    """One ComfyUI's use of this machine. Its workers are numbered from `first` on, as its pool knows them."""

    def __init__(self, asked: dict[str, Any]) -> None:
        self.caller, self.name, self.first = asked["caller"], asked["connection"], asked["first"]
        self.positions, self.config = asked["devices"], asked["config"]
        self.pointers = tempfile.TemporaryDirectory(prefix="sparsp-", ignore_cleanup_errors=True)
        self.back: queue.SimpleQueue[TlsSocket] = queue.SimpleQueue()  # the socket to ComfyUI, which it opens second
        self.socks: list[TlsSocket] = []  # those that bring weights
        self.events: queue.SimpleQueue[tuple[int, str]] = queue.SimpleQueue()  # who has gone, and how
        self.over = threading.Event()

    def end(self, cause: str) -> None:
        self.events.put((HOST, cause))


class Server:
    """Serves one ComfyUI at a time. `devices` are as in `Offer`, and `host` runs a connection's workers on them."""

    def __init__(
        self,
        devices: Sequence[tuple[int | None, str, str]],
        host: Callable[[Connection, Channel], None],
        comfyui: str | None,
        blob_cache: BlobCache,
    ) -> None:
        self._devices, self._host, self._comfyui, self._blob_cache = devices, host, comfyui, blob_cache
        self._versions, self._instance = versions.here(comfyui), secrets.token_hex(8)
        self._connection: Connection | None = None
        self._taking, self._storing = threading.Lock(), threading.Lock()

    def admit(self, sock: TlsSocket) -> None:
        """Answers a new socket's first request, which closes the socket or hands it to a `Connection`."""
        answers = {"offer": self._offer, "take": self._take, "hear": self._hear, "store": self._store}
        try:
            asked = sock.recv_json()
            answers[asked["want"]](sock, asked)
        except InputError as refusal:
            logging.info("A ComfyUI was told that this machine %s", refusal)
            with contextlib.closing(sock), contextlib.suppress(OSError):
                sock.send_json(refusal=str(refusal))
        except OSError as error:
            logging.debug("A socket broke: %r", error)
            sock.close()

    def _check_free(self, asked: dict[str, Any]) -> Connection | None:
        if (connection := self._connection) and connection.caller != asked["caller"]:
            raise InputError(_BUSY)
        return connection

    def _own(self, asked: dict[str, Any]) -> Connection:
        if not (connection := self._connection) or connection.name != asked["connection"]:
            raise InputError("has ended its workers.")
        return connection

    def _offer(self, sock: TlsSocket, asked: dict[str, Any]) -> None:
        self._check_free(asked)
        sock.send_json(devices=self._devices, versions=self._versions, instance=self._instance)
        sock.close()

    def _take(self, sock: TlsSocket, asked: dict[str, Any]) -> None:
        config = asked["config"]
        if "folder" in config["setup"]:
            config["setup"]["folder"] = self._comfyui
        if max(asked["devices"]) >= len(self._devices):
            raise InputError("offers fewer devices than a moment ago. Run again.")
        with self._taking:
            if earlier := self._check_free(asked):
                earlier.end("starts its workers anew")
                earlier.over.wait(ANSWER_SECONDS / 2)
            self._connection = connection = Connection(asked)
        with contextlib.suppress(OSError):  # the connection then ends by itself
            answer = {"folder": connection.pointers.name, "address": sock.own_address}
            sock.send_json(**answer, stored=self._blob_cache.stored(), versions=self._versions)
        try:
            self._host(connection, Channel(sock, connection.back.get(timeout=2 * ANSWER_SECONDS), SILENT_SECONDS))
        except queue.Empty:
            sock.close()
        finally:
            self._free(connection)

    def _free(self, connection: Connection) -> None:
        for sock in connection.socks:
            sock.cut()
        connection.pointers.cleanup()
        if self._connection is connection:
            self._blob_cache.end_connection()
            self._connection = None
        connection.over.set()

    def _hear(self, sock: TlsSocket, asked: dict[str, Any]) -> None:
        connection = self._own(asked)
        sock.send_json()
        connection.back.put(sock)

    def _store(self, sock: TlsSocket, asked: dict[str, Any]) -> None:
        connection = self._own(asked)
        for earlier in connection.socks:
            earlier.cut()
        connection.socks = [sock]
        self._blob_cache.admit(asked)
        sock.send_json()
        with self._storing:
            while True:
                self._blob_cache.take_part(sock, connection.pointers.name)

    def close(self) -> None:
        if connection := self._connection:
            connection.end("was left, because serve is ending")
            connection.over.wait(ANSWER_SECONDS)
