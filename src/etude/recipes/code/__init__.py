"""An agent that repairs a small repository in its workspace, and a scorer that it cannot fool."""

from etude.recipes.code.agent import repair
from etude.recipes.code.scorer import score

__all__ = ["repair", "score"]
