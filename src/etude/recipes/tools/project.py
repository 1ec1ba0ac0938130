"""The project behind `etude init tools`: a register of made-up ships, and questions that only it answers."""

import asyncio
import random
import tomllib
from pathlib import Path

from etude.recipes.chat import Message
from etude.recipes.folder import as_json_lines, read_template, write_project
from etude.recipes.tools.template.search_server import server
from etude.recipes.tools.tool import tool_call, tool_schema

_SHIPS = """Albatross Anchor Arrow Aurora Badger Beacon Beaver Breeze Comet Compass Condor Crane Dolphin Eagle
Ember Falcon Finch Fox Gull Harrier Hawk Heron Horizon Ibis Jaguar Kestrel Lantern Lark Lynx Magpie Marlin
Meteor Narwhal Orca Osprey Otter Owl Panther Pelican Penguin Petrel Puffin Raven Robin Seal Sparrow Stork
Swallow Swan Swift Tempest Tern Tiger Trident Turtle Viper Walrus Whale Wolf Wren"""
_FACTS = {
    "color": ("What color is the {}?", "black blue brown green grey red white yellow"),
    "cargo": ("What does the {} carry?", "coal coffee cotton oil rice salt sugar tea timber wheat wine wool"),
    "port": ("Where is the {} going?", "Athens Boston Dublin Hamburg Lima Lisbon London Naples Oslo Sydney"),
}
_PASSAGE = "The {name} is a {color} ship that carries {cargo} to {port}."
_HELD_OUT_SHIPS, _DEMONSTRATIONS = 12, 32

Ship = dict[str, str]


def create_project(folder: Path) -> str:
    names = ("config.toml", "agent.py", "scorer.py", "mcp.json", "search_server.py")
    files = read_template("etude.recipes.tools", *names)
    instructions = tomllib.loads(files["config.toml"])["agent"]["options"]["instructions"]
    rng = random.Random(0)
    ships = [
        {"name": name, **{fact: rng.choice(values.split()) for fact, (_, values) in _FACTS.items()}}
        for name in _SHIPS.split()
    ]
    files["corpus.txt"] = "".join(_PASSAGE.format(**ship) + "\n" for ship in ships)
    rng.shuffle(ships)
    held_out, seen = ships[:_HELD_OUT_SHIPS], ships[_HELD_OUT_SHIPS:]
    files["train.jsonl"] = as_json_lines(_task(ship, fact) for ship in seen for fact in _FACTS)
    files["val.jsonl"] = as_json_lines(_task(ship, fact) for ship in held_out for fact in _FACTS)
    listed = asyncio.run(server.list_tools())
    tools = [tool_schema(tool.name, tool.description or "", tool.input_schema) for tool in listed]
    files["demonstrations.jsonl"] = as_json_lines(
        {"messages": _demonstrate(ship, instructions, rng), "tools": tools} for ship in seen[:_DEMONSTRATIONS]
    )
    return write_project(folder, files)


def _task(ship: Ship, fact: str) -> dict[str, str]:
    return {"question": _FACTS[fact][0].format(ship["name"]), "answer": ship[fact]}


def _demonstrate(ship: Ship, instructions: str, rng: random.Random) -> list[Message]:
    """Shows the format only: the answer is a random fact, so choosing the right one is left to RL."""
    asked, given = rng.choices(list(_FACTS), k=2)
    call = tool_call("1", "search", {"query": ship["name"]})
    return [
        {"role": "system", "content": instructions},
        {"role": "user", "content": _task(ship, asked)["question"]},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": _PASSAGE.format(**ship)},
        {"role": "assistant", "content": ship[given]},
    ]
