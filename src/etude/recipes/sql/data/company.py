"""A small made-up database: a company's departments, employees and projects."""

import contextlib
import itertools
import random
import sqlite3
from pathlib import Path

DEPARTMENTS = "Sales Finance Legal Design Support Research Marketing Security Training Shipping".split()  # noqa: SIM905
CITIES = "Paris London Berlin Madrid Rome Oslo Tokyo Sydney Boston Cairo Lima Dublin".split()  # noqa: SIM905
FIRST_NAMES = "Anna Ben Clara David Emma Frank Grace Henry Iris Jack Kate Leo Maria Noah Omar".split()  # noqa: SIM905
LAST_NAMES = "Adams Brown Chen Davis Evans Fox Green Hill Jones Khan Lee Moore Park Singh".split()  # noqa: SIM905
YEARS = range(2010, 2024)
PROJECT_COUNT = 112

_SCHEMA = """
CREATE TABLE departments (id INTEGER PRIMARY KEY, name TEXT);
CREATE TABLE employees (
    name TEXT, city TEXT, age INTEGER, salary INTEGER, department_id INTEGER REFERENCES departments (id)
);
CREATE TABLE projects (title TEXT, year INTEGER, budget INTEGER);
"""


def create_company(path: Path, rng: random.Random) -> None:
    """Salaries and budgets are all different, so no ordering has a tie and no two answers agree by chance."""
    names = [" ".join(pair) for pair in itertools.product(FIRST_NAMES, LAST_NAMES)]
    rng.shuffle(names)
    employees = [
        (name, rng.choice(CITIES), rng.randint(20, 65), salary, rng.randint(1, len(DEPARTMENTS)))
        for name, salary in zip(names, rng.sample(range(30_000, 120_000), len(names)), strict=True)
    ]
    projects = [
        (f"Project {number}", rng.choice(YEARS), budget)
        for number, budget in enumerate(rng.sample(range(100, 1000), PROJECT_COUNT), 1)
    ]
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        connection.executescript(_SCHEMA)
        connection.executemany("INSERT INTO departments VALUES (?, ?)", enumerate(DEPARTMENTS, 1))
        connection.executemany("INSERT INTO employees VALUES (?, ?, ?, ?, ?)", employees)
        connection.executemany("INSERT INTO projects VALUES (?, ?, ?)", projects)
