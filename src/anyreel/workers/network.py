"""This machine's addresses, found from its interfaces and never by contacting anything."""

import ipaddress
import socket

import psutil

from anyreel import env
from anyreel.errors import SettingsError, UnsupportedError


def loopback() -> str:
    present = _interfaces()
    for address in ("127.0.0.1", "::1"):
        if address in present:
            return address
    raise UnsupportedError("Workers talk through the loopback interface, and it has no address. Bring it up.")


def chosen_address() -> str | None:
    """The address that `ANYREEL_HOST_ADDRESS` names, itself or by its interface."""
    choice = env.read("ANYREEL_HOST_ADDRESS")
    if choice is None:
        return None
    present = _interfaces()
    for address, interface in present.items():
        if _normal(choice) == address or choice == interface:
            return address
    known = ", ".join(f"{address} ({interface})" for address, interface in present.items())
    raise SettingsError(
        f"ANYREEL_HOST_ADDRESS={choice} is not an address or an interface of {socket.gethostname()}. "
        f"Choose from: {known}."
    )


def interface_of(address: str) -> str | None:
    return _interfaces().get(_normal(address))


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def listen(address: str) -> socket.socket:
    """On a port that the system picks, and that stays taken from then on, so that no two jobs can choose the same."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)


def _interfaces() -> dict[str, str]:
    """Each address's interface, IPv4 first. Link-local IPv6 is left out, as it means nothing to another machine."""
    found = psutil.net_if_addrs()
    return {
        _normal(entry.address): name
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, entries in found.items()
        for entry in entries
        if entry.family == family and not entry.address.lower().startswith("fe80:")
    }


def _normal(address: str) -> str:
    try:
        return str(ipaddress.ip_address(address.strip("[]")))
    except ValueError:
        return address
