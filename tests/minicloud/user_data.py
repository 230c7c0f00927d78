"""Reads user data as cloud-init does, and turns it into scripts for each stage of a boot."""

import base64
import email
import gzip
import re
import shlex
from dataclasses import dataclass, field

import yaml

DEFAULT_MERGE = "dict(replace)+list()+str()"
TYPE_BY_FIRST_LINE = {b"#cloud-config": "cloud-config", b"#cloud-boothook": "cloud-boothook", b"#!": "x-shellscript"}
STAGE_BY_TYPE = {
    "cloud-boothook": "every-boot-early",
    "x-shellscript-per-boot": "every-boot",
    "x-shellscript-per-instance": "first-boot",
    "x-shellscript": "first-boot",
}


@dataclass
class UserData:
    config: dict = field(default_factory=dict)
    scripts: list[tuple[str, bytes]] = field(default_factory=list)  # (stage, program), in the order that they run


def read(data):
    config, scripts = {}, []
    for kind, merge_type, body in _parts(data):
        if kind == "cloud-config":
            config = _add_config(config, body, merge_type)
        elif kind in STAGE_BY_TYPE:
            scripts.append((STAGE_BY_TYPE[kind], body.removeprefix(b"#cloud-boothook\n")))
    files = config.get("write_files") or []
    before = [
        ("first-boot-early", ["set -e", *(_write_file(f) for f in files if not f.get("defer"))]),
        ("first-boot", ["set -e", *(_write_file(f) for f in files if f.get("defer"))]),
    ]
    after = [("every-boot-early", config.get("bootcmd")), ("first-boot", config.get("runcmd"))]
    return UserData(config, [*_shell_scripts(before if files else []), *scripts, *_shell_scripts(after)])


def _parts(data):
    """Each part's type, Merge-Type header and content."""
    data = _unzip(data)
    if b"mime-version:" not in data[:4096].lower():
        yield _guess_type(data), None, data
        return
    for part in email.message_from_bytes(data).walk():
        if part.is_multipart():
            continue
        body, kind = _unzip(part.get_payload(decode=True)), part.get_content_subtype()
        if kind in ("plain", "x-not-multipart", "x-gzip", "gzip", "x-shellscript"):
            kind = _guess_type(body) or kind
        yield kind, part["Merge-Type"] or part["X-Merge-Type"], body


def _unzip(data):
    return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data


def _guess_type(body):
    return next((kind for start, kind in TYPE_BY_FIRST_LINE.items() if body.lstrip().startswith(start)), None)


def _add_config(config, body, merge_type):
    try:
        part = yaml.safe_load(body)
    except yaml.YAMLError:
        return config  # cloud-init logs it and boots on
    if not isinstance(part, dict):
        return config
    how = part.pop("merge_how", None) or part.pop("merge_type", None) or merge_type or DEFAULT_MERGE
    if isinstance(how, str):
        options = {name: re.findall(r"\w+", words) for name, words in re.findall(r"(\w+)\((.*?)\)", how)}
    else:
        options = {merger["name"]: merger.get("settings", []) for merger in how}
    return _merge_dicts(config, part, options)


def _merge_dicts(old, new, options):
    settings = options.get("dict", [])
    merged = dict(old)
    for key, value in new.items():
        if key not in old or "replace" in settings:
            merged[key] = value
        elif isinstance(value, dict) and isinstance(old[key], dict):
            merged[key] = _merge_dicts(old[key], value, options)
        elif isinstance(value, list) and isinstance(old[key], list) and {"recurse_list", "recurse_array"} & {*settings}:
            merged[key] = _merge_lists(old[key], value, options.get("list", ["no_replace"]))
    return merged


def _merge_lists(old, new, settings):
    if "append" in settings:
        return old + new
    if "prepend" in settings:
        return new + old
    return old if "no_replace" in settings else new[: len(old)] + old[len(new) :]


def _shell_scripts(stages):
    for stage, commands in stages:
        if commands:
            lines = [c if isinstance(c, str) else shlex.join(map(str, c)) for c in commands]
            yield stage, "\n".join(["#!/bin/sh", *lines, ""]).encode()


def _write_file(entry):
    content, encoding = entry.get("content", ""), entry.get("encoding", "")
    content = content if isinstance(content, bytes) else content.encode()
    if "b64" in encoding or "base64" in encoding:
        content = base64.b64decode(content)
    if encoding.startswith("gz"):
        content = gzip.decompress(content)
    mode = entry.get("permissions", 0o644)
    mode = mode if isinstance(mode, int) else int(mode, 8)
    path, redirect = shlex.quote(entry["path"]), ">>" if entry.get("append") else ">"
    return (
        f'mkdir -p "$(dirname {path})"\n'
        f"echo '{base64.b64encode(content).decode()}' | base64 -d {redirect}{path}\n"
        f"chmod {mode:o} {path}\nchown {shlex.quote(entry.get('owner', 'root:root'))} {path}"
    )
