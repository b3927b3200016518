"""Ending promptly on SIGTERM and Ctrl-C, with the status that shells and schedulers expect."""

import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from subprocess import Popen
from typing import NoReturn

GRACE_SECONDS = 15
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(BaseException):
    """Not a KeyboardInterrupt, which Lightning turns into status 1."""


class _Listener:
    """Python runs handlers only between the main thread's own steps, so a thread stands by for when it is stuck."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.abrupt = False
        self.children: Sequence[Popen[bytes]] = ()
        self.done = threading.Event()
        self.leaving = threading.RLock()

    def handle(self, number: int, _frame: object) -> None:
        repeated, self.received = self.received is not None, number
        if self.abrupt or repeated:
            self.leave(number)
        if sys.platform != "win32":  # torch would report each loader worker that the same signal ends
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        raise Interrupted

    def stand_by(self, wakeup: socket.socket) -> None:
        with wakeup:
            while number := wakeup.recv(1):
                if number[0] in _SIGNALS and (self.abrupt or not self.done.wait(GRACE_SECONDS)):
                    self.leave(number[0])

    def leave(self, number: int) -> NoReturn:
        """Every file is whole or absent at any moment, so nothing is lost."""
        with self.leaving:
            try:
                self.wind_up()
            finally:
                os._exit(128 + number)

    def wind_up(self) -> None:
        if not self.done.is_set():
            self.done.set()
            say_interrupted()
        for child in self.children:
            child.kill()
        for spawned in multiprocessing.active_children():
            if not spawned.daemon:  # Python would wait for it
                spawned.kill()


_listener: _Listener | None = None


@contextmanager
def ending_on_signals() -> Iterator[None]:
    """After a signal, the block ends in ``SystemExit(128 + number)``, whatever it makes of the interruption."""
    global _listener
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _listener = listener = _Listener()
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    threading.Thread(target=listener.stand_by, args=(reader,), daemon=True).start()
    # A job that its shell started in the background ignores Ctrl-C, and goes on doing so.
    heeded = [number for number in _SIGNALS if signal.getsignal(number) is not signal.SIG_IGN]
    handlers = {number: signal.signal(number, listener.handle) for number in heeded}
    wakeup = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    try:
        yield
    finally:
        _listener = None
        signal.set_wakeup_fd(wakeup)
        writer.close()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if listener.received:
            listener.wind_up()
            raise SystemExit(128 + listener.received)
        listener.done.set()


@contextmanager
def ending_abruptly(children: Sequence[Popen[bytes]] = ()) -> Iterator[None]:
    """For work that cannot be unwound, as among processes that wait for each other. ``children`` end too."""
    listener = _listener or _Listener()
    listener.abrupt, listener.children = True, children
    try:
        yield
    finally:
        listener.abrupt = False


def take_back_sigterm() -> None:
    """Lightning's handler starts a broadcast of its own, which the other processes do not expect, and hangs."""
    if _listener:
        signal.signal(signal.SIGTERM, _listener.handle)


def say_interrupted() -> None:
    # Not through sys.stderr, whose lock the interrupted thread may hold.
    os.write(2, b"\nrobustlit: interrupted; to resume, give the same command again\n")


def _forget_in_child() -> None:
    """A signal to a forked worker is not one to its parent."""
    global _listener
    if _listener:
        _listener = None
        signal.set_wakeup_fd(-1)
        for number in _SIGNALS:
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_in_child)
