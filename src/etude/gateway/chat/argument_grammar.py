"""The grammar of a tool's arguments in its model's own syntax, from their JSON Schema."""

import copy
import json
from collections.abc import Iterator
from typing import Any

from etude.gateway.chat.formats import (
    CDATA_CLOSE,
    CDATA_OPEN,
    GEMMA_QUOTE,
    NEEDS_CDATA,
    ArgumentTags,
    ToolFormat,
)
from etude.gateway.chat.lark import ANY_TEXT, NOTHING, LarkBuilder, either, optional, quote
from etude.gateway.chat.schemas import json_rule, resolve_reference, search_terminal, walk
from etude.gateway.request import Json

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_ANY_KEY = {"python": "/[A-Za-z_][A-Za-z0-9_]*/", "gemma": r"/\w([\w .-]*\w)?/", "tagged": r"/\w[\w.-]*/"}
_PYTHON_WORDS = {"boolean": ["True", "False"], "null": ["None"]}
_MAX_ITEMS = 1000  # a higher bound would make a large grammar
_CASE_COST = 40  # in characters of grammar, since references can multiply the alternatives without end
# What llguidance enforces inside JSON, and this file does not.
_UNENFORCED_KEYWORDS = {
    "string": ("format",),
    "array": ("prefixItems",),
    "object": ("patternProperties", "minProperties", "maxProperties"),
}


class ArgumentGrammar:
    def __init__(self, lark: LarkBuilder, form: ToolFormat, root: Json) -> None:
        self.left_out: set[str] = set()
        self._lark = lark
        self._form = form
        self._root = root

    def rule(self) -> str:
        if self._form.syntax == "json":
            return self._lark.rule(json_rule({"type": "object"} | self._root))
        objects = [case for case in self._cases(self._root) if case["type"] == "object"]
        return either(map(self._object, objects or [{}]))

    def _cases(self, schema: Any, following: tuple[str, ...] = ()) -> Iterator[Json]:
        """The schema's alternatives, each of one type and with no reference at its top."""
        self._lark.spend(_CASE_COST)
        if schema is False:
            return
        schema = dict(schema) if isinstance(schema, dict) else {}
        if reference := schema.pop("$ref", None):
            if reference not in following:
                yield from self._cases(
                    self._merged(schema, self._resolve(reference)), (*following, reference)
                )
        elif parts := schema.pop("allOf", None):
            if len(parts) > 1:
                self.left_out.add("allOf")
            yield from self._cases(self._merged(schema, parts[0]), following)
        elif options := schema.pop("anyOf", None) or schema.pop("oneOf", None):
            for option in options:
                yield from self._cases(self._merged(schema, option), following)
        elif "const" in schema or "enum" in schema:
            for value in [schema["const"]] if "const" in schema else schema["enum"]:
                yield {"type": "string" if isinstance(value, str) else "other", "const": value}
        else:
            kinds = schema.get("type", _TYPES)
            yield from (schema | {"type": kind} for kind in ([kinds] if isinstance(kinds, str) else kinds))

    def _merged(self, outer: Json, inner: Any) -> Any:
        if not isinstance(inner, dict):
            return outer if inner else False
        clashes = {name for name in outer.keys() & inner.keys() if outer[name] != inner[name]}
        self.left_out |= clashes - {"title", "description", "default", "examples", "type"}
        return outer | inner

    def _resolve(self, reference: str) -> Any:
        if (found := resolve_reference(reference, self._root)) is None:
            self.left_out.add("$ref")
            return {}
        return found

    def _object(self, schema: Json) -> str:
        """Listed properties come in their order. Others are allowed only if none is listed."""
        self.left_out.update(name for name in _UNENFORCED_KEYWORDS["object"] if name in schema)
        lark, syntax = self._lark, self._form.syntax
        comma = quote({"gemma": ",", "python": ", "}.get(syntax, ""))
        others, required = schema.get("additionalProperties", True), schema.get("required", [])
        listed = schema.get("properties", {})
        listed = listed | {name: others for name in required if name not in listed}
        # Built from the last property back. `members` starts with no comma, and `rest` follows a member.
        members = rest = NOTHING
        if not listed and (member := self._member(_ANY_KEY[syntax], others)):
            members = optional(f"{member} ({comma} {member})*")
        names = sorted(listed, key=str.lower) if syntax == "gemma" else list(listed)  # as its template does
        for name in reversed(names):
            if not (member := self._member(quote(name), listed[name])):
                continue
            first, later = f"{member} {rest}", f"{comma} {member}"
            if name not in required:
                first, later = f"{first} | {members}", optional(later)
            members, rest = lark.rule(first), lark.rule(f"{later} {rest}")
        return f'"{{" {members} "}}"' if syntax == "gemma" else members

    def _member(self, key: str, schema: Any) -> str:
        """Empty if no value fits."""
        lark, tags = self._lark, self._form.tags
        if not (cases := list(self._cases(schema))):
            return ""
        if not tags:
            equals = ":" if self._form.syntax == "gemma" else "="
            return lark.rule(f"{key} {quote(equals)} {self._value(schema)}")
        values = (self._tagged(case, tags) for case in cases)
        return lark.rule(f"{lark.literal(tags.before_key)} {key} {either(values)}")

    def _tagged(self, case: Json, tags: ArgumentTags) -> str:
        lark = self._lark
        if case["type"] == "string":
            text = self._text(case)
            if tags.cdata:
                text = either(
                    [f"({text} & /[^{NEEDS_CDATA}]*/)", f"{quote(CDATA_OPEN)} {text} {quote(CDATA_CLOSE)}"]
                )
            return f"{lark.literal(tags.after_key)} {lark.until(text, tags.after_value)}"
        after_key = lark.literal(tags.after_json_key or tags.after_key)
        return f"{after_key} {self._json(case)} {lark.literal(tags.after_value)}"

    def _value(self, schema: Any) -> str:
        write = self._gemma if self._form.syntax == "gemma" else self._python
        key = (id(self._root), json.dumps(schema))
        return self._lark.recursive_rule(key, lambda: either(map(write, self._cases(schema))))

    def _python(self, case: Json) -> str:
        """A string in the format's raw quote has no escapes, so one that holds that quote takes the other."""
        if not (raw := self._form.raw_quote) or case["type"] != "string":
            return self._json(case)
        other = "'" if raw == '"' else '"'
        if raw in case.get("const", ""):
            escaped = json.dumps(case["const"], ensure_ascii=False)
            return quote(escaped if other == '"' else "'" + escaped[1:-1].replace("'", "\\'") + "'")
        text = self._text(case)
        quoted = [f"{quote(raw)} ({text} & /[^{raw}]*/) {quote(raw)}"]
        quoted.append(rf"{quote(other)} ({text} & /[^{other}\\\x00-\x1f]*/) {quote(other)}")
        return self._lark.terminal(either(quoted))

    def _gemma(self, case: Json) -> str:
        lark = self._lark
        if isinstance(value := case.get("const"), dict):
            members = {name: {"const": part} for name, part in value.items()}
            return self._object(
                {"properties": members, "required": list(value), "additionalProperties": False}
            )
        if isinstance(value, list):
            items = ' "," '.join(self._value({"const": item}) for item in value)
            return f'"[" {items} "]"'
        if case["type"] == "string":
            return f"{lark.literal(GEMMA_QUOTE)} {lark.until(self._text(case), GEMMA_QUOTE)}"
        if case["type"] == "object":
            return self._object(case)
        if case["type"] != "array":
            return self._json(case)
        return self._gemma_array(case)

    def _gemma_array(self, case: Json) -> str:
        self.left_out.update(name for name in _UNENFORCED_KEYWORDS["array"] if name in case)
        too_high = {name for name in ("minItems", "maxItems") if case.get(name, 0) > _MAX_ITEMS}
        self.left_out |= too_high
        least, most = _bounds({name: case[name] for name in case.keys() - too_high}, "Items")
        items = case.get("items", True)
        if most == 0 or not any(self._cases(items)):
            return '"[" "]"'
        body = item = self._value(items)
        if most != 1:
            body += f' ("," {item}){_repeats(max(least - 1, 0), None if most is None else most - 1)}'
        return f'"[" {body if least else optional(body)} "]"'

    def _text(self, case: Json) -> str:
        """A terminal for a string with no escapes."""
        if "const" in case:
            return quote(case["const"])
        self.left_out.update(name for name in _UNENFORCED_KEYWORDS["string"] if name in case)
        least, most = _bounds(case, "Length")
        text = f"/(?s:.{_repeats(least, most)})/" if least or most is not None else ANY_TEXT
        if "pattern" in case and (matching := search_terminal(case["pattern"])):
            return f"({text} & {matching})"
        self.left_out.update(case.keys() & {"pattern"})
        return text

    def _json(self, case: Json) -> str:
        schema = {"const": case["const"]} if "const" in case else case
        if any("$ref" in part for part in walk(schema)):  # which points into the whole, so that goes along
            schema = copy.deepcopy(schema) | {"$defs": {"root": copy.deepcopy(self._root)}}
            for part in walk(schema):
                if str(part.get("$ref")).startswith("#"):
                    part["$ref"] = f"#/$defs/root{part['$ref'][1:]}"
        rule = self._lark.rule(json_rule(schema))
        if self._form.syntax == "gemma" or (self._form.tags and self._form.tags.after_json_key):
            return rule
        return either([rule, *map(quote, _PYTHON_WORDS.get(case["type"], []))])  # as templates print them


def _repeats(least: int, most: int | None) -> str:
    return f"{{{least},{'' if most is None else most}}}"


def _bounds(schema: Json, of: str) -> tuple[int, int | None]:
    most = schema.get(f"max{of}")
    return int(schema.get(f"min{of}", 0)), None if most is None else int(most)
