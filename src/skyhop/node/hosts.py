"""Names by which the tasks of a job group find each other."""

from __future__ import annotations

from collections.abc import Mapping

from skyhop.node.shell import write_file


def script(addresses: Mapping[str, str], *, confine: bool) -> bytes:
    """sh text that writes them to ~/sky_group_hosts and, on a node of its own, to /etc/hosts."""
    lines = "".join(f"{address} {name}\n" for name, address in addresses.items())
    text = write_file(b'"$home/sky_group_hosts"', lines)
    if confine:
        return text
    # In place, because in a container the file is a mount point.
    return text + b'[ -e hosts ] || cat /etc/hosts >hosts\ncat hosts "$home/sky_group_hosts" >/etc/hosts\n'
