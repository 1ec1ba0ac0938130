"""Demonstrations as ids, from messages."""

from etude.data.conversations import read_turns


def encode_demonstration(tokenizer, messages):
    """Prompt ids and reply ids for each assistant's message. The first message may hold the tools."""
    return [tokenizer.encode_turn(turn)[:2] for turn in read_turns({"messages": messages})]
