"""Made-up word problems in GSM8K's layout, so that the recipe runs with no data."""

import random

from etude.recipes.math.calculator import calculate

# A question, and the words and the expression of each step. `{last}` is the result of the step before.
_KINDS = [
    (
        "{name} has {big} {things} and gets {mid} more. How many {things} does {name} have now?",
        [("Now there are", "{big}+{mid}")],
    ),
    (
        "A shop has {big} {things} and sells {mid} of them. How many are left?",
        [("The shop is left with", "{big}-{mid}")],
    ),
    (
        "{name} buys {small} boxes with {mid} {things} in each. How many {things} is that?",
        [("The boxes hold", "{small}*{mid}")],
    ),
    (
        "{name} shares {product} {things} equally among {small} friends. How many does each get?",
        [("Each friend gets", "{product}/{small}")],
    ),
    (
        "{name} packs {mid} {things} a day for {small} days, and then {big} more. How many is that in all?",
        [("In those days {name} packs", "{mid}*{small}"), ("In all that is", "{last}+{big}")],
    ),
    (
        "{name} has ${big} and buys {small} {things} at ${price} each. How many dollars are left?",
        [("The {things} cost", "{small}*{price}"), ("That leaves", "{big}-{last}")],
    ),
]
_NAMES = ("Ana", "Ben", "Chen", "Dara", "Eli", "Femi", "Gita", "Hugo")
_THINGS = ("apples", "books", "candles", "cups", "pens", "stamps", "tickets", "tiles")


def generate_problems(count: int, rng: random.Random) -> list[dict[str, str]]:
    """No two have the same calculation, so none that is held out has been seen."""
    problems: dict[tuple[str, ...], dict[str, str]] = {}
    while len(problems) < count:
        question, steps = rng.choice(_KINDS)
        small, mid = rng.randint(3, 19), rng.randint(23, 499)
        values: dict[str, object] = {"small": small, "mid": mid, "product": small * mid}
        values |= {"big": rng.randint(1000, 9999), "price": rng.randint(2, 49)}
        values |= {"name": rng.choice(_NAMES), "things": rng.choice(_THINGS)}
        lines, expressions = [], []
        for words, formula in steps:
            expressions.append(expression := formula.format(**values))
            values["last"] = result = calculate(expression)
            lines.append(f"{words.format(**values)} {expression} = <<{expression}={result}>>{result}.")
        answer = "\n".join([*lines, f"#### {result}"])
        problems[tuple(expressions)] = {"question": question.format(**values), "answer": answer}
    return list(problems.values())
