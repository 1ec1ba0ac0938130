"""A LangGraph text-to-SQL agent: write -> execute -> check -> rewrite -> execute ..., up to a turn limit.

Etude calls `solve` once for each episode. The name given to `chat` is the call's role.
"""

import asyncio
from typing import Any, Literal, TypedDict

from langgraph.graph import END, START, StateGraph

from etude import LLM, DataError, RunError
from etude.recipes.sql.chat import chat
from etude.recipes.sql.execution import QueryResult, SqlDialect, dialect_of, run_query_async
from etude.recipes.sql.options import SqlOptions, parse_options
from etude.recipes.sql.prompts import (
    PREVIEW_ROWS,
    check_prompt,
    describe,
    find_advice,
    rewrite_prompt,
    write_prompt,
)
from etude.recipes.sql.replies import approves, extract_query, without_thinking


class State(TypedDict, total=False):
    llm: LLM
    options: SqlOptions
    database: str
    dialect: SqlDialect
    schema: str
    question: str
    turns: int
    query: str
    result: QueryResult
    advice: str | None
    review: str
    accepted: bool
    database_failed: bool


async def write(state: State) -> State:
    prompt = write_prompt(state["schema"], state["question"], state["dialect"])
    reply = await chat(state["llm"], "write", prompt, state["options"].query_max_tokens)
    return {"query": extract_query(reply), "turns": 1}


async def execute(state: State) -> State:
    database, query = state["database"], state["query"]
    try:
        result = await run_query_async(database, query, keep_rows=PREVIEW_ROWS)
        return {"result": result, "advice": find_advice(database, query, result, state["options"])}
    except (DataError, RunError, OSError):
        # The database or the machine failed, not the query. Raising would count against the model.
        return {"database_failed": True}


async def check(state: State) -> State:
    runs = bool(state["result"].columns)
    if state["options"].check == "execution":
        return {"accepted": runs, "review": ""}
    prompt = check_prompt(
        state["schema"], state["question"], state["query"], state["result"], state["dialect"]
    )
    review = without_thinking(await chat(state["llm"], "check", prompt, state["options"].check_max_tokens))
    return {"accepted": runs and approves(review), "review": review}


async def rewrite(state: State) -> State:
    prompt = rewrite_prompt(
        state["schema"],
        state["question"],
        state["query"],
        state["result"],
        state["review"],
        state["advice"],
        state["dialect"],
    )
    reply = await chat(state["llm"], "rewrite", prompt, state["options"].query_max_tokens)
    return {"query": extract_query(reply), "turns": state["turns"] + 1}


# The routers are async because LangGraph would send a plain function to a thread.
async def after_query(state: State) -> Literal["go_on", "done"]:
    """The last query allowed is the answer whatever it does, so it is neither run nor checked."""
    return "go_on" if state["turns"] < state["options"].max_turns else "done"


async def after_execute(state: State) -> Literal["go_on", "done"]:
    """A query that could not be run is the answer: the scorer runs it, or leaves the episode unscored."""
    return "done" if state.get("database_failed") else "go_on"


async def after_check(state: State) -> Literal["go_on", "done"]:
    return "done" if state["accepted"] else "go_on"


builder = StateGraph(State)
for node in (write, execute, check, rewrite):
    builder.add_node(node)
builder.add_edge(START, "write")
builder.add_conditional_edges("write", after_query, {"go_on": "execute", "done": END})
builder.add_conditional_edges("execute", after_execute, {"go_on": "check", "done": END})
builder.add_conditional_edges("check", after_check, {"go_on": "rewrite", "done": END})
builder.add_conditional_edges("rewrite", after_query, {"go_on": "execute", "done": END})
graph = builder.compile()


async def solve(task: dict[str, Any], llm: LLM) -> str:
    """Returns a query that answers `task["question"]` on `task["database"]`, a file or a PostgreSQL URL."""
    options = parse_options(llm.options)
    for name in ("database", "question"):
        if not isinstance(task.get(name), str):
            raise DataError(f"The task has no text in {name!r}. Add it, and keep it out of data.hidden.")
    schema, question = await asyncio.to_thread(
        describe, task["database"], task["question"], options, task.get("evidence")
    )
    start: State = {
        "llm": llm,
        "options": options,
        "database": task["database"],
        "dialect": dialect_of(task["database"]),
        "schema": schema,
        "question": question,
    }
    end = await graph.ainvoke(start, {"recursion_limit": len(graph.nodes) * options.max_turns})
    return str(end["query"])


solve.check_options = parse_options  # type: ignore[attr-defined]  # Etude calls it before the model loads
