"""What can be asked about the made-up company. `{}` stands for one of a kind's values."""

from collections.abc import Sequence
from typing import NamedTuple

from etude.recipes.sql.data.company import CITIES, DEPARTMENTS, FIRST_NAMES, LAST_NAMES, YEARS


class Kind(NamedTuple):
    query: str
    values: Sequence[object]
    phrasings: list[str]


KINDS = [
    Kind(
        "SELECT name FROM employees WHERE city = '{}'",
        CITIES,
        [
            "List the names of the employees in {}.",
            "What are the names of employees who live in {}?",
            "Name the employees whose city is {}.",
        ],
    ),
    Kind(
        "SELECT salary FROM employees WHERE name = '{}'",
        [f"{first} {last}" for first, last in zip(FIRST_NAMES, LAST_NAMES, strict=False)],
        ["What is the salary of {}?", "Show the salary of the employee named {}.", "How much does {} earn?"],
    ),
    Kind(
        "SELECT title FROM projects WHERE year = {}",
        YEARS,
        [
            "List the titles of the projects from {}.",
            "What are the titles of projects in the year {}?",
            "Show the title of each {} project.",
        ],
    ),
    Kind(
        "SELECT COUNT(*) FROM employees WHERE age > {}",
        range(24, 58, 2),
        [
            "How many employees are older than {}?",
            "Count the employees with an age above {}.",
            "What is the number of employees over the age of {}?",
        ],
    ),
    Kind(
        "SELECT COUNT(*) FROM projects WHERE budget < {}",
        range(250, 950, 50),
        [
            "How many projects have a budget below {}?",
            "Count the projects with a budget less than {}.",
            "What is the number of projects with a budget under {}?",
        ],
    ),
    Kind(
        "SELECT AVG(salary) FROM employees WHERE city = '{}'",
        CITIES,
        [
            "What is the average salary of employees in {}?",
            "Find the mean salary in the city of {}.",
            "Show the average salary in {}.",
        ],
    ),
    Kind(
        "SELECT SUM(budget) FROM projects WHERE year = {}",
        YEARS,
        [
            "What is the total budget of the projects from {}?",
            "Find the sum of the project budgets in {}.",
            "Add up the budgets of all projects in the year {}.",
        ],
    ),
    Kind(
        "SELECT MAX(salary) FROM employees WHERE city = '{}'",
        CITIES,
        [
            "What is the highest salary in {}?",
            "Find the maximum salary of employees in {}.",
            "Show the largest salary in the city of {}.",
        ],
    ),
    Kind(
        "SELECT name FROM employees ORDER BY salary DESC LIMIT {}",
        range(2, 14),
        [
            "Name the {} employees with the highest salary.",
            "List the names of the top {} employees by salary.",
            "What are the names of the {} best paid employees?",
        ],
    ),
    Kind(
        "SELECT employees.name FROM employees JOIN departments ON department_id = id "
        "WHERE departments.name = '{}'",
        DEPARTMENTS,
        [
            "List the names of the employees in the {} department.",
            "Name the employees whose department is {}.",
            "What are the names of the people in the department called {}?",
        ],
    ),
]
