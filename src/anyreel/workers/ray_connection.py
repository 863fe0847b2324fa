"""This process's one connection to Ray, shared by its Generators: to a cluster, or to an instance of its own."""

import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import ray

from anyreel import env
from anyreel.errors import SettingsError
from anyreel.workers import network

_CONNECT_SECONDS = 10
_lock = threading.RLock()
_users = 0
_held: "_Held | None" = None


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """A connection that the program itself has made is used as it is, and left open."""
    global _users, _held
    address = address or env.read("RAY_ADDRESS")
    with _lock:
        if _held is not None and _held.address != address:
            raise SettingsError(
                f"This process already uses the Ray cluster at {_held.address or 'this machine'}, and Ray allows one. "
                "Close the Generators that use it first."
            )
        if not ray.is_initialized():
            _held = _Held(address)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0 and _held is not None:
                _held.release()
                _held = None


def is_own_instance() -> bool:
    return _held is not None and _held.address in (None, "local")


class _Held:
    """Connects in a thread of its own. On Linux, Ray's processes die with the thread that started them."""

    def __init__(self, address: str | None) -> None:
        self.address = address
        self._released = threading.Event()
        ready: Future[None] = Future()
        self._thread = threading.Thread(target=self._hold, args=(ready,), name="anyreel ray", daemon=True)
        self._thread.start()
        try:
            ready.result()
        except BaseException:
            self._released.set()
            raise

    def release(self) -> None:
        self._released.set()
        self._thread.join()

    def _hold(self, ready: "Future[None]") -> None:
        try:
            if self.address in (None, "local"):
                _start_here()
            else:
                _connect(str(self.address))
        except BaseException as error:
            ready.set_exception(error)
            return
        ready.set_result(None)
        self._released.wait()
        ray.shutdown()


def _connect(address: str) -> None:
    options: dict[str, Any] = {}
    if address != "auto" and "://" not in address:
        own = _reach(address)
        # Not told, Ray asks the system for its route to a public name server.
        if not network.is_loopback(own):
            options["_node_ip_address"] = own
    try:
        ray.init(address, logging_level="ERROR", **options)
    except Exception as error:  # Ray has its own classes for a missing token or another version.
        raise SettingsError(f"Cannot join the Ray cluster at {address}: {error}") from error


def _reach(address: str) -> str:
    """This machine's address as the cluster sees it. Ray itself would try a wrong address for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError
    except ValueError:
        raise SettingsError(f"ray_address {address!r} is invalid. Write HOST:PORT, [IPV6]:PORT or auto.") from None
    try:
        with socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS) as probe:
            return str(probe.getsockname()[0])
    except OSError as error:
        raise SettingsError(
            f"No Ray cluster answers at {address} ({error}). Give the address that `ray start --head` printed."
        ) from error


def _start_here() -> None:
    """An instance on loopback that contacts nothing outside."""
    with ExitStack() as changes:
        changes.enter_context(env.exported({"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}))
        # Despite its name, that variable keeps Ray to loopback on every system. This process has read it already.
        changes.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        # Even with the dashboard and statistics off, Ray starts a server that asks three clouds' metadata services
        # which of them it runs on. No option prevents that, and nothing here needs the server.
        changes.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
        ray.init("local", include_dashboard=False, logging_level="ERROR")
