"""Reading OpenSSH's known_hosts, which paramiko refuses whole if it has a marker line."""

from __future__ import annotations

import base64
import hashlib
import hmac
import re
from pathlib import Path


def known_host_keys(host: str, port: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the user's trusted and revoked keys for a host, each as "type base64"."""
    try:
        lines = Path("~/.ssh/known_hosts").expanduser().read_text(errors="replace").splitlines()
    except OSError:
        return (), ()
    name = host.lower() if port == 22 else f"[{host.lower()}]:{port}"
    found: dict[str, list[str]] = {"": [], "@revoked": []}
    for words in map(str.split, lines):
        marker = words.pop(0) if words and words[0].startswith(("@", "#")) else ""
        if marker in found and len(words) >= 3 and _names(words[0], name):
            found[marker].append(f"{words[1]} {words[2]}")
    return tuple(found[""]), tuple(found["@revoked"])


def key_fingerprint(key: str) -> str:
    """Return a key's fingerprint as `ssh-keygen -l` prints it."""
    digest = hashlib.sha256(base64.b64decode(key.split()[1])).digest()
    return "SHA256:" + base64.b64encode(digest).decode().rstrip("=")


def _names(patterns: str, name: str) -> bool:
    if patterns.startswith("|1|"):
        try:
            salt, digest = map(base64.b64decode, patterns[3:].split("|"))
        except ValueError:
            return False
        return hmac.digest(salt, name.encode(), "sha1") == digest
    matching = [
        pattern
        for pattern in patterns.lower().split(",")
        if re.fullmatch(re.escape(pattern.lstrip("!")).replace(r"\*", ".*").replace(r"\?", "."), name)
    ]
    return bool(matching) and not any(pattern.startswith("!") for pattern in matching)
