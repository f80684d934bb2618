"""Most of a worker's start is imports, and the tests start hundreds. Here one process imports, and forks them.

The tests of installing, of killing ComfyUI, of RAM and of other machines start their workers as users do.
"""

import contextlib
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import psutil


class _Parent:
    def __init__(self, setup, environment):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._lock = threading.Lock()
        with theirs:
            command = [sys.executable, "-u", "-X", "utf8", __file__, json.dumps([sys.path, setup])]
            self._process = subprocess.Popen(command, stdin=theirs, env=environment, start_new_session=True)

    def ask(self, query, descriptors=()):
        with self._lock:
            socket.send_fds(self._socket, [json.dumps(query).encode()], descriptors)
            return int(self._socket.recv(32))


class _Child:
    """As much of a Popen as a pool uses."""

    def __init__(self, parent, descriptors, environment):
        (orders, stdin), (stdout, log) = os.pipe(), os.pipe()
        self._parent, self._code = parent, None
        self.stdin, self.stdout = os.fdopen(stdin, "wb"), os.fdopen(stdout, "rb")
        places = {0: orders, 1: log, 2: log} | {number: number for number in descriptors}
        self.pid = parent.ask({"places": list(places), "environment": environment}, list(places.values()))
        for descriptor in set(places.values()):
            os.close(descriptor)

    def kill(self):
        if self._code is None:
            os.kill(self.pid, signal.SIGKILL)

    def wait(self):
        if self._code is None:
            self._code = self._parent.ask({"wait": self.pid})
        return self._code


def install():
    from sparsp_core.bootstrap import server_setup
    from sparsp_core.transport import wiring
    from tests.simulated_card import machine

    spawn, parents, lock = wiring.spawn, {}, threading.Lock()

    def fork(command, ends, environment):
        card = environment.get("CUDA_VISIBLE_DEVICES")
        if (card != "-1" and machine.VARIABLE not in environment) or "MALLOC_MMAP_THRESHOLD_" in environment:
            return spawn(command, ends, environment)
        setup = server_setup() if "comfy.cli_args" in sys.modules else None
        if setup and Path(setup[0]) not in [Path(entry).resolve() for entry in sys.path]:
            setup = None
        key = repr((setup, card))  # ComfyUI's modules read its flags and its card on import
        with lock:
            if key not in parents:
                parents[key] = _Parent(setup, environment)
        return _Child(parents[key], ends.descriptors(), dict(environment))

    if sys.platform == "linux":
        wiring.spawn = fork


def workers_of(pid=None):
    """A process's descendants, except those that only fork, and the servers that it has started with theirs."""
    process, found = psutil.Process(pid), []
    for child in process.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if "--listen" not in (words := child.cmdline()):
                found += [child] * (Path(__file__).name not in str(words[:5])) + child.children(recursive=True)
    return found


def _become_worker(query, descriptors):
    import fcntl
    import runpy

    import sparsp_core

    os.setsid()
    aside = [fcntl.fcntl(number, fcntl.F_DUPFD, max(query["places"] + descriptors) + 1) for number in descriptors]
    for number in descriptors:
        os.close(number)
    for number, place in zip(aside, query["places"], strict=True):
        os.dup2(number, place)
        os.close(number)
    os.environ.clear()
    os.environ.update(query["environment"])
    runpy.run_path(str(Path(sparsp_core.__file__).parent / "worker" / "main.py"), run_name="__main__")


def _serve(path, setup):
    gc.disable()
    sys.path[:] = path
    import sparsp_core.worker.loop

    if setup:
        from sparsp_core.bootstrap import import_comfy

        import_comfy(setup[0], setup[1] | {"cpu": os.environ["CUDA_VISIBLE_DEVICES"] == "-1"})
        import sparsp_core.worker.build
        import sparsp_core.worker.comfy_service  # noqa: F401
    host = socket.socket(fileno=0)
    while (received := socket.recv_fds(host, 2**17, 64))[0]:
        query, descriptors = json.loads(received[0]), received[1]
        if "wait" in query:
            answer = os.waitstatus_to_exitcode(os.waitpid(query["wait"], 0)[1])
        elif not (answer := os.fork()):
            host.detach()
            _become_worker(query, descriptors)
        for number in descriptors:
            os.close(number)
        host.send(str(answer).encode())
    os._exit(0)


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
