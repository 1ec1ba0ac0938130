"""Bundles `assets/` into one HTML page, whose Content Security Policy lets nothing else load or run."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from string import Template

ASSETS = Path(__file__).with_name("assets")
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w-]+\.js)";\n', re.MULTILINE)
_LARGEST_EXACT = 2**53


@dataclass(frozen=True)
class Page:
    html: str
    policy: str


def build_page(data: str = "") -> Page:
    """`data` is a report's embedded base64. A page that has it needs no server and may not contact one."""
    script = "".join(_modules("main.js", set()))
    style = "".join(path.read_text(encoding="utf-8") for path in sorted(ASSETS.glob("*.css")))
    images, requests = ("data:", "'none'") if data else ("data: 'self'", "'self'")
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; img-src {images}; "
        f"connect-src {requests}; base-uri 'none'; form-action 'none'; "
        "require-trusted-types-for 'script'"
    )
    template = Template((ASSETS / "index.html").read_text(encoding="utf-8"))
    return Page(template.substitute(policy=policy, style=style, script=script, data=data), policy)


def as_json(value: object) -> str:
    """JSON for a browser: NaN becomes null, and an integer that it would round becomes a string."""
    safe = json.loads(
        json.dumps(value),
        parse_constant=lambda _: None,
        parse_int=lambda digits: int(digits) if abs(int(digits)) <= _LARGEST_EXACT else digits,
    )
    return json.dumps(safe, separators=(",", ":"))


def _modules(name: str, joined: set[str]) -> list[str]:
    """A module's source, after that of its imports. They share one scope, so top-level names must differ."""
    if name in joined:
        return []
    joined.add(name)
    source = (ASSETS / name).read_text(encoding="utf-8")
    imported = [module for other in _IMPORT.findall(source) for module in _modules(other, joined)]
    return [*imported, _IMPORT.sub("", source)]


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
