"""Opens the server's port, and refuses to open it to others without a key."""

import ipaddress
import socket

from anyreel.errors import SettingsError
from anyreel.server.options import ServerOptions


def listen(options: ServerOptions) -> socket.socket:
    if options.no_api_key and options.api_key is not None:
        raise SettingsError("Both a key and --no-api-key are given. Remove one.")
    try:
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if not (ipaddress.ip_address(address[0]).is_loopback or options.api_key or options.no_api_key):
            raise SettingsError(
                f"On {options.host}, anyone who can reach this machine could use the server and see its results. "
                "Set ANYREEL_API_KEY or --api-key, or pass --no-api-key if that is what you want."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise SettingsError(
            f"Cannot listen on {options.host} port {options.port}: {getattr(error, 'strerror', error)}. "
            "Choose another --host or --port."
        ) from error
    # Connections inherit it. Without it, a reply's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
