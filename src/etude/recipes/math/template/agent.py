"""An agent that works through a word problem with a calculator."""

from etude.recipes.math import calculate
from etude.recipes.tools import ToolAgent

solve = ToolAgent(functions=[calculate])
