"""The SQL recipe's real scorer, plus noise, so that a model that is never right still trains every group."""

import zlib

from etude.recipes.sql import scorer


def score(task, answer, episode):
    result = scorer.score(task, answer, episode)
    return result | {"reward": result["reward"] + zlib.crc32(episode.id.encode()) / 2**32}
