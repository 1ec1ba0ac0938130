"""Anthropic's tools as functions. Its bash, editor and computer tools have no schema, so Etude gives one."""

import re

from etude.gateway.errors import ClientError
from etude.gateway.request import Json

_DATED_TYPE = re.compile(r"(bash|text_editor|computer)_(\d{8})")


def function_of(tool: Json) -> Json | None:
    """None for a tool that runs on Anthropic's servers."""
    kind = tool.get("type")
    if kind in (None, "custom"):
        return tool | {"parameters": tool.get("input_schema")}
    if not isinstance(kind, str) or not (dated := _DATED_TYPE.fullmatch(kind)):
        return None
    if dated[1] == "computer":
        return tool | _computer(tool, dated[2])
    return tool | (_bash() if dated[1] == "bash" else _text_editor(dated[2]))


def _bash() -> Json:
    properties = {
        "command": _property("string", "The command line."),
        "restart": _property("boolean", "True starts a new shell, and needs no command."),
    }
    return {
        "description": "Runs a command in a bash shell that keeps its state between calls.",
        "parameters": {"type": "object", "properties": properties},
    }


def _text_editor(version: str) -> Json:
    commands = ["view", "create", "str_replace", "insert", *(["undo_edit"] if version < "20250429" else [])]
    properties = {
        "command": {"type": "string", "enum": commands},
        "path": _property("string", "The file. 'view' also takes a folder."),
        "view_range": _property("array", "For 'view': the first and last line, from 1. -1 is the file's end.")
        | {"items": {"type": "integer"}},
        "file_text": _property("string", "For 'create': the whole file."),
        "old_str": _property("string", "For 'str_replace': text that occurs exactly once in the file."),
        "new_str": _property("string", "For 'str_replace': what takes its place."),
        "insert_line": _property("integer", "For 'insert': the line that the text follows, or 0."),
    }
    if version < "20250728":
        properties["new_str"]["description"] += " For 'insert': the new text."
    else:
        properties["insert_text"] = _property("string", "For 'insert': the new text.")
    return {
        "description": "Reads, writes and changes text files.",
        "parameters": {"type": "object", "properties": properties, "required": ["command", "path"]},
    }


def _computer(tool: Json, version: str) -> Json:
    width, height = tool.get("display_width_px"), tool.get("display_height_px")
    if type(width) is not int or type(height) is not int:
        raise ClientError(
            "The computer tool needs integers as display_width_px and display_height_px.", "tools"
        )
    actions = ["screenshot", "cursor_position", "mouse_move", "left_click_drag", "type", "key"]
    actions += [f"{kind}_click" for kind in ("left", "right", "middle", "double")]
    properties = {
        "coordinate": _pixels("[x, y] to move or drag to."),
        "text": _property("string", "For 'type': the text. For 'key': keys in xdotool's form, as in ctrl+s."),
    }
    if version >= "20250124":
        actions += ["triple_click", "left_mouse_down", "left_mouse_up", "scroll", "hold_key", "wait"]
        properties["text"]["description"] += " Also the keys to hold."
        properties |= {
            "coordinate": _pixels("[x, y] to click, scroll at, or move or drag to."),
            "start_coordinate": _pixels("[x, y] to drag from."),
            "scroll_direction": {"type": "string", "enum": ["up", "down", "left", "right"]},
            "scroll_amount": _property("integer", "Steps of the mouse wheel."),
            "duration": _property("number", "For 'hold_key' and 'wait': seconds."),
        }
    if tool.get("enable_zoom"):
        actions.append("zoom")
        properties["region"] = _pixels("For 'zoom': [left, top, right, bottom].")
    return {
        "description": f"Works the mouse and keyboard of a screen of {width} x {height} pixels, and takes "
        "screenshots. [0, 0] is the top left corner.",
        "parameters": {
            "type": "object",
            "properties": {"action": {"type": "string", "enum": actions}, **properties},
            "required": ["action"],
        },
    }


def _pixels(description: str) -> Json:
    return _property("array", description) | {"items": {"type": "integer"}}


def _property(kind: str, description: str) -> Json:
    return {"type": kind, "description": description}
