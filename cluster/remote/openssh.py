"""Entries for OpenSSH's config, checked against the same host keys that Muster pins."""

from __future__ import annotations

import re
from pathlib import Path

from muster import records
from muster.cluster.handle import Handle
from muster.errors import NotReady, UsageError
from muster.model import Instance


def ssh_config(handle: Handle) -> str:
    """Also writes the known_hosts file that the entries name."""
    if handle.config.provider.type == "embedded":
        raise UsageError("Embedded nodes are folders on this machine and have no SSH.", "Use `muster attach`.")
    instances = handle.instances()
    head = handle.find_head(instances)
    host = handle.head_host(head)
    if host is None:
        raise NotReady(f"{head.id} has no address to connect to.", "`muster status` shows its state.")
    workers = [node for node in instances if node.alive and node.id != head.id and node.private_ip]
    known_hosts = handle.store.folder / "known_hosts"
    pins = [f"{_word(node.id)} {key}\n" for node in (head, *workers) for key in _keys(node)]
    records.write_private(known_hosts, "".join(pins).encode())

    name, proxy = _word(handle.config.name), handle.config.auth.ssh_proxy_command
    route = {"ProxyCommand": proxy.replace("\\\n", "").replace("\n", " ").strip()} if proxy else {}
    entries = [_entry(name, {"HostName": _word(host), **_login(handle, head, known_hosts), **route})]
    for node in workers:
        settings = {"HostName": _word(node.private_ip or ""), **_login(handle, node, known_hosts), "ProxyJump": name}
        entries.append(_entry(f"{name}-{_word(node.id)}", settings))
    return "\n".join(entries)


def _keys(node: Instance) -> list[str]:
    return [" ".join(key.split()[:2]) for key in (node.host_key, node.boot_key) if key]


def _login(handle: Handle, node: Instance, known_hosts: Path) -> dict[str, str]:
    key = handle.login_key_path
    first_use = handle.config.provider.type == "local" and not _keys(node)
    return {
        "User": _word(handle.config.auth.ssh_user),
        **({"IdentityFile": _path(key), "IdentitiesOnly": "yes"} if key else {}),
        "HostKeyAlias": _word(node.id),  # addresses are reused; ids are not
        "UserKnownHostsFile": _path(known_hosts),
        "StrictHostKeyChecking": "accept-new" if first_use else "yes",
    }


def _entry(name: str, settings: dict[str, str]) -> str:
    return f"Host {name}\n" + "".join(f"  {key} {value}\n" for key, value in settings.items())


def _word(text: str) -> str:
    return re.sub(r"[^\w.:@-]", "_", text)


def _path(path: Path) -> str:
    return '"' + path.as_posix().replace("%", "%%").replace('"', '\\"') + '"'
