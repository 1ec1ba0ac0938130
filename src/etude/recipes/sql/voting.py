"""Chooses one of several sampled queries by their results. It never sees a gold query."""

from collections.abc import Callable, Sequence

from etude.recipes.sql.matching import ResultMatcher


def vote(matcher: ResultMatcher, answers: Sequence[object]) -> int:
    """The place of an answer whose result most answers share. One that does not run has no vote.

    Rows count in any order at first, and then their order is put to the winners. A tie goes to the earliest.
    """
    queries = {place: answer for place, answer in enumerate(answers) if isinstance(answer, str)}
    ran = {query: matcher.run(query) for query in dict.fromkeys(queries.values())}
    results = {place: ran[query] for place, query in queries.items() if ran[query].columns}
    if not results:
        return 0
    winners = _largest_group(list(results), lambda a, b: matcher.same(results[a], results[b], ordered=False))
    return _largest_group(winners, lambda a, b: matcher.same(results[a], results[b], ordered=True))[0]


def _largest_group(places: list[int], agree: Callable[[int, int], bool]) -> list[int]:
    groups: dict[int, list[int]] = {}
    for place in places:
        groups.setdefault(next((first for first in groups if agree(first, place)), place), []).append(place)
    return max(groups.values(), key=len)
