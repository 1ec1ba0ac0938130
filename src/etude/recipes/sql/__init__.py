"""A text-to-SQL agent, its reward and its data. Only `agent` and `chat` import LangChain."""

from etude.recipes.sql.matching import execution_match

__all__ = ["execution_match"]
