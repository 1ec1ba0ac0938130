"""Parses bash's commands. Syntax that it does not know is an error, and is never skipped."""

import re

from etude.peers.verl.shell.syntax import (
    AndOr,
    Assignment,
    Case,
    For,
    Function,
    If,
    Node,
    Not,
    Parameter,
    SimpleCommand,
    Statements,
    Text,
    While,
    Word,
)
from etude.peers.verl.shell.words import WordParser

_END = r"(?![^\s;&|()<>])"  # of a keyword
DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")
_DECLARING_WORDS = [(Text(name, False),) for name in DECLARATIONS]


def parse(text: str) -> Node:
    return _Parser(text.replace("\r\n", "\n")).block(r"\Z")


class _Parser(WordParser):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._here_documents: list[str] = []  # the delimiters of those that start on the next line

    def block(self, end: str) -> Node:
        body = self._statements(end)
        self.expect(end)
        return body

    def _statements(self, end: str) -> Node:
        body = []
        while not self._skip(lines=True).peek(end):
            statement = self._pipeline()
            while operator := self._skip().accept(r"&&|\|\|"):
                statement = AndOr(statement, operator[0], self._skip(lines=True)._pipeline())
            separator = self.accept(r"&|;(?![;&])")
            body.append(Statements([statement], True) if separator and separator[0] == "&" else statement)
        return Statements(body)

    def _skip(self, lines: bool = False) -> "_Parser":
        while self.accept(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?") and lines and self.accept(r"\n"):
            while self._here_documents:
                self.expect(rf"(?:[^\n]*\n)*?\t*{re.escape(self._here_documents.pop(0))}(?:\n|\Z)")
        return self

    def _pipeline(self) -> Node:
        self.accept(r"time[ \t]+(?=[{(])")
        if self.accept(f"!{_END}"):
            return Not(self._skip()._pipeline())
        command = self._command()
        if not self._skip().accept(r"\|&|\|(?!\|)"):
            return command
        rest = self._skip(lines=True)._pipeline()
        return Statements([Statements([command], True, hides_output=True), Statements([rest], True)])

    def _command(self) -> Node:
        start = self.position
        compound = self._compound()
        words: list[Word | Assignment] = []
        name: Word | None = None
        hides_output = False
        while True:
            if redirection := self._skip().accept(r"(\d*)(<<<|<<-?|&>>?|>>|[<>]&|>\||<>|[<>](?!\())"):
                hides_output |= ">" in redirection[2] and redirection[1] in ("", "1")
                self._redirect(redirection[2])
            elif compound:
                break
            elif (name is None or name in _DECLARING_WORDS) and (assignment := self._assignment()):
                words.append(assignment)
            elif word := self.word():
                words.append(word)
                name = name or word
            else:
                break
        if self.position == start:
            self.fail()
        command = compound or SimpleCommand(words, self._since(start))
        return Statements([command], hides_output=True) if hides_output else command

    def _redirect(self, operator: str) -> None:
        target = self._skip().word()
        if operator in ("<<", "<<-"):
            self._here_documents.append("".join(part.text for part in target if isinstance(part, Text)))

    def _assignment(self) -> Assignment | None:
        if not (head := self.accept(r"([A-Za-z_]\w*)(\[[^]\n]*\])?(\+?)=")):
            return None
        value = self._words(r"\)", lines=True) if self.accept(r"\(") else self.word()
        return Assignment(head[1], value, bool(head[3]), bool(head[2]))

    def _words(self, end: str, lines: bool = False) -> list[Word]:
        words = []
        while not self._skip(lines).accept(end):
            words.append(self.word() or self.fail())
        return words

    def _compound(self) -> Node | None:
        start = self.position
        if self.accept(r"\(\("):
            return SimpleCommand([(Text("let", False),), self.arithmetic()], self._since(start))
        if self.accept(r"\("):
            return Statements([self.block(r"\)")], True)
        if named := self.accept(r"function[ \t]+([\w:.-]+)(?:[ \t]*\(\))?|([\w:.-]+)[ \t]*\([ \t]*\)"):
            return Function(named[1] or named[2], self._skip(lines=True)._command())
        if self.peek(rf"(then|elif|else|fi|do|done|esac|\}}){_END}"):
            self.fail()
        keyword = self.accept(rf"(\{{|\[\[|if|case|for|while|until){_END}")
        match keyword and keyword[0]:
            case "{":
                return self.block(r"\}")
            case "[[":
                return self._test(start)
            case "if":
                return self._if()
            case "case":
                return self._case(start)
            case "for":
                return self._for(start)
            case "while" | "until" as kind:
                condition, body = self.block(f"do{_END}"), self.block(f"done{_END}")
                return While(condition if kind == "while" else Not(condition), body, self._since(start))
        return None

    def _test(self, start: int) -> Node:
        words: list[Word | Assignment] = [(Text("[[", False),)]
        while not self._skip(lines=True).accept(rf"\]\]{_END}"):
            words.append(self.word() or (Text(self.expect(r"&&|\|\||[()<>|]")[0], False),))
        return SimpleCommand(words, self._since(start))

    def _if(self) -> Node:
        condition, then = self.block(f"then{_END}"), self._statements(f"(elif|else|fi){_END}")
        if self.accept("elif"):
            return If(condition, then, self._if())
        self.accept("else")
        return If(condition, then, self.block(f"fi{_END}"))

    def _case(self, start: int) -> Node:
        case = Case(self._skip().word(), [], self._since(start))
        self._skip(lines=True).expect(f"in{_END}")
        while not self._skip(lines=True).accept(f"esac{_END}"):
            self.accept(r"\(")
            patterns = [self._skip().word()]
            while self._skip().expect(r"[|)]")[0] == "|":
                patterns.append(self._skip().word())
            body = self._statements(f";;|;&|esac{_END}")
            case.branches.append((patterns, body, self.expect(";;&|;;|;&|")[0]))
        return case

    def _for(self, start: int) -> Node:
        is_counted = self._skip().accept(r"\(\(")
        name = "" if is_counted else self.expect(r"\w+")[0]
        items: list[Word] = [self.arithmetic() if is_counted else (Parameter("@", True),)]
        if self._skip().accept(f"in{_END}"):
            items = self._words(r"(?=[;\n])")
        self.accept(";")
        self._skip(lines=True).expect(f"do{_END}")
        body = self.block(f"done{_END}")
        if is_counted:
            return While(
                SimpleCommand([(Text("let", False),), *items], "for ((...))"), body, self._since(start)
            )
        return For(name, items, body, self._since(start))

    def _since(self, start: int) -> str:
        return self.text[start : self.position].strip()
