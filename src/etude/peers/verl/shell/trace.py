"""Follows one path through a script, and records the commands that it would start."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from etude.data.files import read_text
from etude.errors import DataError
from etude.peers.verl.shell import syntax
from etude.peers.verl.shell.assignments import assign, declare
from etude.peers.verl.shell.builtins import apply_builtin, changes_nothing
from etude.peers.verl.shell.conditions import any_of, evaluate_test, matches, negate
from etude.peers.verl.shell.expansion import Expander
from etude.peers.verl.shell.parser import DECLARATIONS, parse
from etude.peers.verl.shell.state import UNKNOWN, ShellState, Status, assigned_names, is_known
from etude.peers.verl.shell.syntax import Assignment, Node, ShellError, SimpleCommand

_MOST_STEPS = 20_000
_MOST_ROUNDS = 100  # of a loop, after which its effect counts as unknown
_SELECTS_PYTHON = re.compile(r"\b(conda|mamba|micromamba)(\.sh| shell)\b|\bactivate\b")


@dataclass
class Invocation:
    words: list[str]
    exports: dict[str, str]
    folder: str
    unread: list[str]  # code before it that could not be read, and may have set any variable


class _Jump(Exception):
    """`exit`, `return`, `break` or `continue`."""

    def __init__(self, kind: str, status: Status) -> None:
        self.kind, self.status = kind, status


class Trace:
    """Where a condition is unknown, it takes the next of `choices`, and adds True to them if none is left."""

    def __init__(self, state: ShellState, choices: list[bool]) -> None:
        self.state, self.choices = state, choices
        self.calls: list[Invocation] = []
        self.doubts: list[str] = []  # the source of each unknown condition
        self.steps = 0
        self._unread: list[str] = []
        self._output: list[str] = []
        self._terminal = self._output
        self._source = ""  # of the latest command
        self._substituted: Status = True

    @property
    def _expand(self) -> Expander:
        return Expander(self.state, self._output_of)

    def follow(self, node: Node) -> Status:
        """As a subshell: nothing that it sets outlasts it."""
        outer, self.state = self.state, self.state.copy()
        try:
            return self._visit(node)
        except _Jump as jump:
            return jump.status
        finally:
            self.state = outer

    def _output_of(self, node: Node) -> str:
        with self._capture() as output:
            self._substituted = self.follow(node)
        return "".join(output)

    @contextlib.contextmanager
    def _capture(self) -> Iterator[list[str]]:
        outer, self._output = self._output, []
        try:
            yield self._output
        finally:
            self._output = outer

    def _decide(self, status: Status, source: str = "") -> bool:
        if status is not None:
            return status
        self.doubts.append(source or self._source)
        if len(self.choices) < len(self.doubts):
            self.choices.append(True)
        return self.choices[len(self.doubts) - 1]

    def _can_skip(self, *branches: Node) -> bool:
        """Otherwise each `|| true` would double the paths to follow."""
        return self._output is self._terminal and all(changes_nothing(each, self.state) for each in branches)

    def _visit(self, node: Node) -> Status:
        self.steps += 1
        if self.steps > _MOST_STEPS:
            raise ShellError(f"it takes more than {_MOST_STEPS:,} steps")
        match node:
            case SimpleCommand():
                return self._command(node)
            case syntax.Statements(body, is_subshell, hides_output):
                with self._capture() if hides_output else contextlib.nullcontext():
                    return [True, *map(self.follow if is_subshell else self._visit, body)][-1]
            case syntax.Not(body):
                return negate(self._visit(body))
            case syntax.AndOr(left, operator, right):
                if (status := self._visit(left)) is None and self._can_skip(right):
                    return None
                succeeded = self._decide(status)
                return self._visit(right) if succeeded == (operator == "&&") else succeeded
            case syntax.If(condition, then, otherwise):
                if (status := self._visit(condition)) is None and self._can_skip(then, otherwise):
                    return None
                return self._visit(then if self._decide(status) else otherwise)
            case syntax.Case():
                return self._case(node)
            case syntax.For() | syntax.While():
                self._loop(node)
                return None
            case syntax.Function(name, body):
                self.state.functions[name] = body
                return True

    def _case(self, node: syntax.Case) -> Status:
        subject = self.state.as_tested(self._expand.text(node.subject))
        status: Status = True
        falls_through = False
        for patterns, body, end in node.branches:
            found = [matches(subject, self.state.as_tested(self._expand.pattern(each))) for each in patterns]
            if falls_through or self._decide(any_of(found), node.source):
                status, falls_through = self._visit(body), end == ";&"
                if end == ";;":
                    break
        return status

    def _loop(self, node: syntax.For | syntax.While) -> None:
        if isinstance(node, syntax.For):
            items = [field for word in node.items for field in self._expand.fields(word)]
            if all(map(is_known, items)):
                for item in items:
                    self.state.put(node.name, [item])
                    if not self._round(node.body):
                        break
                return
            self.state.forget([node.name])
        else:
            for _ in range(_MOST_ROUNDS):
                if (status := self._visit(node.condition)) is None:
                    break
                if not status or not self._round(node.body):
                    return
        # The number of rounds is unknown, and so is whatever a round may change.
        self.state.forget(names := assigned_names(node.source))
        before = self.state.copy()
        if self._decide(None, node.source):
            self._round(node.body)
        after = self.state.variables
        self.state.forget(names + [name for name in after if after[name] != before.variables.get(name)])

    def _round(self, body: Node) -> bool:
        """Whether the loop goes on."""
        try:
            self._visit(body)
        except _Jump as jump:
            if jump.kind not in ("break", "continue"):
                raise
            return jump.kind == "continue"
        return True

    def _command(self, node: SimpleCommand) -> Status:
        self._substituted = True
        if node.source.startswith("[["):
            return self._extended_test(node)
        assignments = [word for word in node.words if isinstance(word, Assignment)]
        words = [
            field for word in node.words if isinstance(word, tuple) for field in self._expand.fields(word)
        ]
        if words and words[0] in DECLARATIONS:
            if any(UNKNOWN in word.partition("=")[0] for word in words):  # as in `export $(cat .env)`
                self._unread.append(node.source)
            declare(words, assignments, self._expand)
            return True
        saved = {each.name: self.state.variables.get(each.name) for each in assignments}
        for each in assignments:
            assign(each, self._expand)
        if not words:
            return self._substituted
        self._source = node.source
        added = set(saved) - self.state.exported
        self.state.exported |= added
        try:
            return self._start(words)
        finally:
            self.state.restore(saved)
            self.state.exported -= added

    def _extended_test(self, node: SimpleCommand) -> Status:
        words = [""]
        for word in node.words[1:]:
            assert isinstance(word, tuple)
            expand = self._expand.pattern if words[-1] in ("=", "==", "!=") else self._expand.text
            words.append(self.state.as_tested(expand(word)))
        self._source = node.source
        return evaluate_test(words[1:], self.state, is_extended=True)

    def _start(self, words: list[str]) -> Status:
        match words:
            case [name, *arguments] if name in self.state.functions:
                return self._call_function(self.state.functions[name], arguments)
            case ["break" | "continue", levels] if levels != "1":
                raise ShellError(f"it has `{self._source}`, which is not understood")
            case ["exit" | "return" | "break" | "continue" as kind, *code]:
                raise _Jump(kind, code == ["0"] if code and is_known(code[0]) else None)
            case ["source" | ".", name, *arguments]:
                return self._include(Path(self.state.get("PWD"), name), arguments)
            case ["eval", *code] if is_known("".join(code)) or "=" in "".join(code):
                return self._visit(parse(" ".join(code)))
            case ["eval", *_]:
                return self._skip()
            case [*_, "bash" | "sh" | "/bin/bash", "-c" | "-lc", text]:
                child = self.state.copy()
                child.restore(dict.fromkeys(child.variables.keys() - child.exported - child.inherited.keys()))
                outer, self.state, child.arguments = self.state, child, []
                status, self.state = self.follow(parse(text)), outer
                return status
        if not (result := apply_builtin(words, self.state)):
            self.calls.append(
                Invocation(words, self.state.exports(), self.state.get("PWD"), list(self._unread))
            )
        status, output = result or (None, UNKNOWN)
        self._output.append(output)
        if words[0] == "exec" and len(words) > 1:
            raise _Jump("exit", None)
        return status

    def _call_function(self, body: Node, arguments: list[str]) -> Status:
        outer, self.state.shadowed = self.state.shadowed, {}
        try:
            return self._call(body, arguments)
        finally:
            self.state.restore(self.state.shadowed)
            self.state.shadowed = outer

    def _call(self, body: Node, arguments: list[str] | None) -> Status:
        outer = self.state.arguments
        self.state.arguments = outer if arguments is None else arguments
        try:
            return self._visit(body)
        except _Jump as jump:
            if jump.kind != "return":
                raise
            return jump.status
        finally:
            if arguments is not None:
                self.state.arguments = outer

    def _include(self, path: Path, arguments: list[str]) -> Status:
        if _SELECTS_PYTHON.search(self._source) or not path.is_file():
            return self._skip()
        try:
            body = parse(read_text(path))
        except (DataError, ShellError):
            return self._skip()
        outer = self.state.variables.get("BASH_SOURCE", [])
        self.state.put("BASH_SOURCE", [str(path), *outer])
        status = self._call(body, arguments or None)
        self.state.put("BASH_SOURCE", outer)
        return status

    def _skip(self) -> Status:
        if not _SELECTS_PYTHON.search(self._source):
            self._unread.append(self._source)
        return None
