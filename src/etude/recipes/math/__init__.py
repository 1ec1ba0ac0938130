"""A calculator agent for word problems, in GSM8K's layout."""

from etude.recipes.math.answers import final_number
from etude.recipes.math.calculator import calculate

__all__ = ["calculate", "final_number"]
