"""Gets pip and uv from their wheels, where pip's settings say. Neither needs installing."""

import base64
import configparser
import contextlib
import fcntl
import glob
import hashlib
import html
import http.client
import io
import os
import re
import ssl
import tempfile
import urllib.request
import zipfile
import zlib
from typing import Dict, Iterator, List, Optional, Tuple
from urllib.parse import unquote, urljoin, urlsplit

from . import layout
from .layout import AgentError
from .limits import DOWNLOAD_S
from .system_pip import SystemPip

Version = Tuple[int, ...]

_CONFIG_FILES = ("/etc/xdg/pip/pip.conf", "/etc/pip.conf", ".pip/pip.conf", ".config/pip/pip.conf")
_WHEELS = {
    "pip": re.compile(r"pip-(\d+(?:\.\d+)*)-(?:py2\.)?py3-none-any\.whl$"),
    "uv": re.compile(rf"uv-(\d+(?:\.\d+)*)-py3-none-[\w.]*manylinux_2_17_{os.uname().machine}[\w.]*\.whl$"),
}
_UNUSABLE = (OSError, ValueError, http.client.HTTPException, zipfile.BadZipFile, zlib.error)
_ANY_PYTHON = (99, 0)  # uv is a native program


def find_pip(python: Version) -> str:
    """The absolute path of the newest pip that this version of Python can run."""
    folder = os.path.abspath("{}/{}.{}".format(layout.PIP_DIR, *python))
    os.makedirs(folder, mode=0o700, exist_ok=True)
    with open(os.path.join(folder, "lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for path in _newest_first(glob.glob(glob.escape(folder) + "/*"), "pip"):
            return path
        name, data = _fetch_pip(python, folder)
        layout.write_private(os.path.join(folder, name), data)
        return os.path.join(folder, name)


def fetch_uv() -> Optional[bytes]:
    """The program itself, seconds sooner than pip would get it. None leaves the work, and the complaints, to pip."""
    settings = read_settings()
    for source in _sources(settings, "uv"):
        with contextlib.suppress(*_UNUSABLE, KeyError):
            for place in _candidates(source, _ANY_PYTHON, settings, "uv"):
                with zipfile.ZipFile(io.BytesIO(_read(place, settings))) as wheel:
                    return wheel.read("uv-{}.data/scripts/uv".format(_file_name(place).split("-")[1]))
    return None


def supports(requirement: str, python: Version) -> bool:
    floor = re.search(r">=\s*(\d+)\.(\d+)", requirement)
    return not floor or python >= (int(floor.group(1)), int(floor.group(2)))


def links(page: str, url: str, python: Version, project: str) -> List[str]:
    """The usable wheels on an index's page."""
    found = []
    for tag in re.findall(r"""<a\s(?:"[^"]*"|'[^']*'|[^>"'])*>""", page):
        fields = {name: html.unescape(value) for name, _, value in re.findall(r"""([\w-]+)=(["'])(.*?)\2""", tag)}
        if "data-yanked" not in tag and supports(fields.get("data-requires-python", ""), python):
            found.append(urljoin(url, fields.get("href", "")))
    return _newest_first(found, project)


def read_settings() -> Dict[str, str]:
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read([*_CONFIG_FILES, os.environ.get("PIP_CONFIG_FILE", "")], encoding="utf-8")
    except configparser.Error as error:
        raise AgentError(f"pip's configuration cannot be read: {type(error).__name__}") from error
    pairs = [pair for section in ("global", "install") if parser.has_section(section) for pair in parser.items(section)]
    pairs += [(name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-"): value for name, value in pairs}


def uses_index(settings: Dict[str, str]) -> bool:
    return settings.get("no-index", "0").lower() in ("0", "false", "no", "off", "")


def _sources(settings: Dict[str, str], project: str) -> Iterator[str]:
    yield from settings.get("find-links", "").split()
    if uses_index(settings):
        for index in (*settings.get("index-url", "").split(), *settings.get("extra-index-url", "").split()):
            yield f"{index.rstrip('/')}/{project}/"


def _fetch_pip(python: Version, folder: str) -> Tuple[str, bytes]:
    settings, problems = read_settings(), []
    for source in _sources(settings, "pip"):
        try:
            for place in _candidates(source, python, settings, "pip"):
                data = _read(place, settings)
                if _runs_on(data, python):
                    return _file_name(place), data
        except _UNUSABLE as error:
            problems.append(f" {without_password(source)}: {error}.")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        system = SystemPip(scratch, python)
        for path in system.wheels():
            if _runs_on(layout.read(path), python):
                return os.path.basename(path), layout.read(path)
    problems.append(" " + without_password(system.complaint))
    raise AgentError("Found no pip through pip's settings or the system's packages." + "".join(problems).rstrip())


def _candidates(source: str, python: Version, settings: Dict[str, str], project: str) -> List[str]:
    if source.startswith(("http://", "https://")):
        return links(_read(source, settings).decode("utf-8", "replace"), source, python, project)
    folder = unquote(urlsplit(source).path) if source.startswith("file:") else os.path.expanduser(source)
    return _newest_first(glob.glob(folder + "/*.whl"), project)


def _read(place: str, settings: Dict[str, str]) -> bytes:
    url = urlsplit(place)
    if url.scheme not in ("http", "https"):
        return layout.read(place)
    request = urllib.request.Request(without_password(place), headers={"Accept": "text/html, */*;q=0.1"})
    if url.username:
        pair = f"{unquote(url.username)}:{unquote(url.password or '')}"
        request.add_unredirected_header("Authorization", "Basic " + base64.b64encode(pair.encode()).decode())
    proxies = dict.fromkeys(("http", "https"), settings["proxy"]) if settings.get("proxy") else None
    secure = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=settings.get("cert")))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies), secure)
    with opener.open(request, timeout=DOWNLOAD_S) as response:
        data: bytes = response.read()
    if url.fragment.startswith("sha256=") and hashlib.sha256(data).hexdigest() != url.fragment[len("sha256=") :]:
        raise ValueError(f"{_file_name(place)} does not match its checksum")
    return data


def _runs_on(wheel: bytes, python: Version) -> bool:
    with zipfile.ZipFile(io.BytesIO(wheel)) as archive:
        metadata = b"".join(archive.read(name) for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
    return all(supports(line.decode(), python) for line in re.findall(rb"(?m)^Requires-Python:(.*)$", metadata))


def without_password(url: str) -> str:
    return re.sub(r"//[^/\s]*@", "//", url)


def _file_name(place: str) -> str:
    return os.path.basename(urlsplit(place).path if "://" in place else place)


def _newest_first(places: List[str], project: str) -> List[str]:
    matches = [(_WHEELS[project].match(_file_name(place)), place) for place in places]
    versions = [(tuple(map(int, match.group(1).split("."))), place) for match, place in matches if match]
    return [place for _, place in sorted(versions, reverse=True)]
