"""A relay on loopback that stands for a network cable: it can be slow, and it can be cut without a word."""

import contextlib
import socket
import threading
import time


class Cable:
    def __init__(self, port, bytes_per_second=float("inf")):
        self._listener, self._port = socket.create_server(("127.0.0.1", 0)), port
        self.address, self.bytes_per_second = f"127.0.0.1:{self._listener.getsockname()[1]}", bytes_per_second
        self.is_cut, self.carried, self.connections, self._sockets = False, 0, 0, [self._listener]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                self.connections += 1
                far = socket.create_connection(("127.0.0.1", self._port))
                for pair in (near, far), (far, near):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._sockets.append(pair[0])
                    threading.Thread(target=self._carry, args=pair, daemon=True).start()

    def _carry(self, source, target):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and not self.is_cut:
                self.carried += len(data)
                time.sleep(len(data) / self.bytes_per_second)
                target.sendall(data)
        if not self.is_cut:
            with contextlib.suppress(OSError):
                target.shutdown(socket.SHUT_RDWR)

    def drop(self):
        """Close the open connections. New ones are taken."""
        for each in self._sockets[1:]:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
