"""Decides which of this machine's files a sandbox sees. It sees nothing that is not listed here."""

import functools
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_SYSTEM = ("usr", "bin", "sbin", "lib", "lib32", "lib64")
# The rest of /etc may hold keys and passwords, which a sandbox that root starts could read.
_ETC = (
    *("alternatives", "ld.so.cache", "passwd", "group", "nsswitch.conf", "localtime", "os-release"),
    *("hosts", "resolv.conf", "protocols", "services", "mime.types", "fonts", "java*", "python3*"),
    *("ssl/certs", "ssl/openssl.cnf", "pki/ca-trust", "pki/tls/certs", "pki/tls/cert.pem"),
)
# Not the whole prefix, which may be the project's own folder or the user's home.
_PYTHON = ("bin", "lib", "lib64", "libexec", "include", "ssl", "pyvenv.cfg")
_USUAL_PATH = ("/usr/local/bin", "/usr/bin", "/bin")


@dataclass(frozen=True)
class View:
    """Of the paths that hold a file, the innermost decides whether it is seen.

    If a path is in two lists, `visible` overrides `private`, and `secret` overrides both.
    """

    visible: tuple[str, ...] = ()
    private: tuple[str, ...] = ()
    secret: tuple[str, ...] = ()


@dataclass(frozen=True)
class Mounts:
    arguments: tuple[str, ...]  # for bubblewrap
    covers: tuple[str, ...]  # empty folders over private ones, to be made read-only once all is mounted
    search_path: str


@functools.lru_cache(maxsize=16)
def plan_mounts(view: View, files: tuple[str, ...]) -> Mounts:
    """Each path is mounted where it really is, so that no second name for it can bypass a cover."""
    names = [path for path in (*_defaults(), *map(Path, view.visible + files)) if os.path.exists(path)]  # noqa: PTH110
    is_visible = {Path(path).resolve(): False for path in (os.path.expanduser("~"), *view.private)}  # noqa: PTH111
    is_visible |= {name.resolve(): True for name in names}
    is_visible |= {Path(path).resolve(): False for path in view.secret}

    def is_inside_visible(path: Path) -> bool:
        return next((is_visible[parent] for parent in path.parents if parent in is_visible), False)

    arguments, covers = [], []
    for path in sorted(is_visible):
        if is_visible[path] == is_inside_visible(path) or not os.path.exists(path):  # noqa: PTH110
            continue
        if is_visible[path]:
            arguments += ["--ro-bind", str(path), str(path)]
        elif path.is_dir():
            arguments += ["--tmpfs", str(path)]
            covers.append(str(path))
        else:
            arguments += ["--ro-bind", os.devnull, str(path)]
    links: set[Path] = set()
    for name in sorted({Path(os.path.normpath(name)) for name in names}):
        if name != name.resolve() and not is_inside_visible(name) and links.isdisjoint(name.parents):
            arguments += ["--symlink", str(name.resolve()), str(name)]
            links.add(name)

    holders = {name.parent for name in names if name.is_file()}
    folders = [
        str(folder)
        for folder in map(Path, os.get_exec_path())
        if folder.is_absolute() and (folder in holders or is_visible.get(folder, is_inside_visible(folder)))
    ]
    search_path = dict.fromkeys([str(Path(sys.executable).parent), *folders, *_USUAL_PATH])
    return Mounts(tuple(arguments), tuple(covers), os.pathsep.join(search_path))


def _defaults() -> Iterator[Path]:
    yield from (Path("/", name) for name in _SYSTEM)
    yield from (path for pattern in _ETC for path in Path("/etc").glob(pattern))
    yield from (Path(prefix, name) for prefix in (sys.prefix, sys.base_prefix) for name in _PYTHON)
    yield (python := Path(sys.executable))
    while python.is_symlink():  # a virtual environment's may lead through any folder
        yield (python := python.parent.resolve() / python.readlink())
