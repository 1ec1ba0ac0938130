"""Spares Triton's interpreter work that has no effect on what a kernel computes."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace


@cache
def speed_up_interpreter():
    from triton.runtime import interpreter

    # It computes a check for each integer operation, and then asserts it only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches `triton.language` anew at each call. This process never compiles, so once will do.
    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once
