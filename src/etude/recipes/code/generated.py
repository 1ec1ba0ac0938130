"""Made-up repositories: a module of two small functions, one of them wrong, and a file of tests."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

_HIDDEN_CALLS = 12  # of each function

Arguments = Literal["a, b", "a", "items", "text"]
# The docstring, the parameters, the right expression, and wrong ones. {k} is a constant.
_KINDS: list[tuple[str, Arguments, str, list[str]]] = [
    ("Add {a} and {b}", "a, b", "{a} + {b}", ["{a} - {b}", "{a} * {b}", "{a}"]),
    ("Subtract {b} from {a}", "a, b", "{a} - {b}", ["{a} + {b}", "{b} - {a}", "{a} * {b}"]),
    ("Multiply {a} by {b}", "a, b", "{a} * {b}", ["{a} + {b}", "{a} - {b}", "{a} * {a}"]),
    ("The remainder of {a} divided by {b}", "a, b", "{a} % {b}", ["{a} // {b}", "{a} - {b}"]),
    ("The larger of {a} and {b}", "a, b", "max({a}, {b})", ["min({a}, {b})", "{a}", "{a} + {b}"]),
    ("The smaller of {a} and {b}", "a, b", "min({a}, {b})", ["max({a}, {b})", "{b}", "{a} - {b}"]),
    ("Whether {a} equals {b}", "a, b", "{a} == {b}", ["{a} != {b}", "{a} > {b}"]),
    ("Add {k} to {a}", "a", "{a} + {k}", ["{a} - {k}", "{a} + 1", "{a} * {k}"]),
    ("Multiply {a} by {k}", "a", "{a} * {k}", ["{a} + {k}", "{a} * 10", "{a}"]),
    ("Whether {a} is greater than {k}", "a", "{a} > {k}", ["{a} < {k}", "{a} >= {k}", "{a} == {k}"]),
    ("Whether {a} is less than {k}", "a", "{a} < {k}", ["{a} > {k}", "{a} <= {k}", "{a} == {k}"]),
    ("The absolute value of {a}", "a", "abs({a})", ["-{a}", "{a}"]),
    ("The sum of the {items}", "items", "sum({items})", ["len({items})", "max({items})", "{items}[0]"]),
    ("The number of {items}", "items", "len({items})", ["sum({items})", "len({items}) - 1"]),
    ("The largest of the {items}", "items", "max({items})", ["min({items})", "sum({items})"]),
    ("The smallest of the {items}", "items", "min({items})", ["max({items})", "{items}[0]"]),
    ("The first of the {items}", "items", "{items}[0]", ["{items}[1]", "{items}[-1]"]),
    ("The last of the {items}", "items", "{items}[-1]", ["{items}[0]", "{items}[1]"]),
    ("The {items}, sorted", "items", "sorted({items})", ["{items}", "{items}[::-1]"]),
    ("The {text} in upper case", "text", "{text}.upper()", ["{text}.lower()", "{text}", "{text}.title()"]),
    ("The {text} in lower case", "text", "{text}.lower()", ["{text}.upper()", "{text}", "{text}.title()"]),
    ("The length of the {text}", "text", "len({text})", ["len({text}) + 1", "{text}.count(' ')"]),
]
# Each split takes its own third of every list, so the splits share no name.
_WORDS = {
    "module": "shop bank farm game clinic hotel garden school studio market depot museum cinema harbor "
    "bakery library garage kitchen office theater factory airport station orchard",
    "function": "compute derive evaluate resolve obtain produce measure assess figure convert process handle "
    "report fetch build make get find pick apply update prepare select lookup",
    "number": "price cost width height speed weight score level stock depth age rate size amount budget "
    "bonus fee tax margin offset credit volume distance load",
    "items": "prices costs widths heights speeds weights scores levels stocks depths ages rates sizes "
    "amounts budgets bonuses fees taxes margins offsets credits volumes distances loads",
    "text": "name title label city word note tag code brand color street topic author phrase header "
    "caption subject comment message country team genre motto slogan",
}
SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Repository:
    name: str
    files: dict[str, str]
    task: dict[str, Any]
    fix: dict[str, str]  # the arguments of the edit that repairs it


@dataclass(frozen=True)
class _Function:
    name: str
    parameters: str
    docstring: str
    right: str
    wrong: str
    calls: list[list[Any]]  # the wrong expression fails the first, which the repository's own test makes

    def source(self, expression: str) -> str:
        return f'def {self.name}({self.parameters}):\n    """{self.docstring}."""\n    return {expression}\n'

    def compiled(self, expression: str) -> Callable[..., Any]:
        function: Callable[..., Any] = eval(f"lambda {self.parameters}: {expression}")  # only from _KINDS
        return function

    @property
    def example(self) -> str:
        return f"{self.name}({json.dumps(self.calls[0])[1:-1]})".replace('"', "'")


def generate_repositories(split: str, count: int) -> list[Repository]:
    """No two have the same module. A longer list starts with the shorter one."""
    rng = random.Random(split)
    words = {role: text.split()[SPLITS.index(split) :: len(SPLITS)] for role, text in _WORDS.items()}
    found: dict[str, Repository] = {}
    while len(found) < count:
        names, kinds = rng.sample(words["function"], 2), rng.sample(_KINDS, 2)
        functions = [_function(name, kind, words, rng) for name, kind in zip(names, kinds, strict=True)]
        repository = _repository(f"{split}-{len(found):03}", rng.choice(words["module"]), functions, rng)
        source = repository.files[repository.task["file"]]
        if source.count(repository.fix["old"]) == 1:
            found.setdefault(source, repository)
    return list(found.values())


def _function(
    name: str, kind: tuple[str, Arguments, str, list[str]], words: dict[str, list[str]], rng: random.Random
) -> _Function:
    docstring, arguments, right, wrong = kind
    (a, b), k = rng.sample(words["number"], 2), rng.randint(2, 9)
    names = {"a": a, "b": b, "items": rng.choice(words["items"]), "text": rng.choice(words["text"]), "k": k}
    parameters = ", ".join(str(names[each]) for each in arguments.split(", "))
    docstring, right, bug = (text.format(**names) for text in (docstring, right, rng.choice(wrong)))
    function = _Function(name, parameters, docstring, right, bug, _calls(arguments, k, rng))
    good, bad = function.compiled(function.right), function.compiled(function.wrong)
    function.calls.sort(key=lambda call: good(*call) == bad(*call))
    return function


def _calls(arguments: Arguments, k: int, rng: random.Random) -> list[list[Any]]:
    """They include the cases on which near misses differ: equal numbers, a boundary, either sign."""
    calls: list[list[Any]]
    if arguments == "a, b":
        calls = [[k + 2, k + 2], [k + 9, 4], [3, k + 3]]
        calls += [rng.sample(range(2, 30), 2) for _ in range(_HIDDEN_CALLS)]
    elif arguments == "a":
        calls = [[k - 1], [k], [k + 1], [-k], *([each] for each in rng.sample(range(-20, 40), _HIDDEN_CALLS))]
    elif arguments == "items":
        calls = [
            [[k + 1, k + 3, 1, k]],
            *([rng.sample(range(1, 10), rng.randint(3, 5))] for _ in range(_HIDDEN_CALLS)),
        ]
    else:
        calls = [
            [f"{rng.choice('ABCD')}{'xyz'[: rng.randint(1, 3)]} {rng.choice('efgh')}Q"]
            for _ in range(_HIDDEN_CALLS)
        ]
    return rng.sample(calls[:_HIDDEN_CALLS], _HIDDEN_CALLS)


def _repository(name: str, module: str, functions: list[_Function], rng: random.Random) -> Repository:
    broken, file = rng.choice(functions), f"{module}.py"
    source = "\n\n".join(each.source(each.wrong if each is broken else each.right) for each in functions)
    tests = f"from {module} import {', '.join(sorted(each.name for each in functions))}\n\n"
    checks = []
    for each in functions:
        results = [each.compiled(each.right)(*call) for call in each.calls]
        message = f"{each.example} should be {results[0]!r}"
        tests += f'assert {each.example} == {results[0]!r}, "{message}"\n'
        checks += [
            {"function": each.name, "arguments": call, "returns": result}
            for call, result in zip(each.calls, results, strict=True)
        ]
        if each is broken:
            issue = f"{message}, but is {each.compiled(each.wrong)(*each.calls[0])!r}."
    task = {"repo": name, "file": file, "issue": issue, "test": f"python -B test_{file}", "checks": checks}
    fix = {"path": file, "old": f"return {broken.wrong}", "new": f"return {broken.right}"}
    return Repository(name, {file: source, f"test_{file}": tests}, task, fix)
