"""A run folder with known contents, and a dashboard that serves it from a thread."""

import asyncio
import contextlib
import math
import queue
import shutil
import threading
from pathlib import Path
from urllib.parse import urlencode

from tokenizers import Tokenizer

from etude.dashboard.episodes import EpisodeRange, Episodes
from etude.dashboard.report import write_report
from etude.dashboard.run import Run
from etude.dashboard.server import serving
from etude.records import Call, Episode, Evaluation
from etude.store.run_folder import RunFolder
from etude.store.validations import Validation
from support.images import as_url, image_file, image_part, text_part

FORMAT_1 = Path(__file__).parents[1] / "store" / "format-1"
TOKENIZER_FILE = FORMAT_1 / "model" / "tokenizer.json"
TOKENIZER = Tokenizer.from_file(str(TOKENIZER_FILE))
MARKUP = '</script><script>window.ran=1</script><img src=x onerror="window.ran=1"><!-- ${x} &amp;'
VALIDATIONS = {("untrained", 0): [0, 0, 1], ("warm_start", 0): [0, 1, 1], ("rl", 3): [1, 1, 0]}
IMAGE_FILES = [image_file(0, (400, 300)), image_file(1, (31, 20), "WEBP"), image_file(2, (32, 20), "GIF")]
SVG = as_url(b"<svg/>", "image/svg+xml")


def make_call(role, messages, reply, **fields):
    ids = TOKENIZER.encode(reply, add_special_tokens=False).ids
    tokens = [1, 2], ids, [math.log(0.25)] * len(ids), [0] * len(ids)
    return Call("call", role, messages, reply, "stop", 1.0, 64, *tokens, **fields)


def make_group(group_id, question, rewards):
    """Each episode asks for a tool in an untrained call, and answers in a trained one."""
    split = group_id.split("-")[0]
    asked = [{"role": "user", "content": question}]
    tool_calls = [{"id": "1", "type": "function", "function": {"name": "look_up", "arguments": "{}"}}]
    told = [
        *asked,
        {"role": "assistant", "content": None, "tool_calls": tool_calls},
        {"role": "tool", "content": "Zürich"},
    ]
    episodes = []
    for member, reward in enumerate(rewards):
        episode = Episode(f"{group_id}-{member}", group_id, split, {"question": question}, reward=reward)
        episode.outcome = "unscored" if reward is None else "failed" if reward < 0 else "scored"
        episode.advantage = reward - 0.5 if split == "train" and reward is not None else None
        episode.calls = [
            make_call("plan", asked, "Looking", tool_calls=tool_calls),
            make_call("write", told, f"Reply of {episode.episode_id} é", advantage=episode.advantage),
        ]
        episodes.append(episode)
    return episodes


def episode_of_markup():
    """Markup wherever a model, a tool, a task or a scorer can put text."""
    tool_calls = [{"function": {"name": MARKUP, "arguments": MARKUP}}]
    messages = [
        {"role": MARKUP, "content": [{"text": MARKUP}]},
        {"role": "tool", "content": MARKUP + "\ud800"},
    ]
    call = make_call(MARKUP, messages, MARKUP, tool_calls=tool_calls, reasoning=MARKUP)
    task = {"question": MARKUP, MARKUP: {"id": 2**63 - 1, "weight": math.nan}}
    texts = {"answer": MARKUP, "error": MARKUP, "dropped": MARKUP, "scores": {MARKUP: math.inf}}
    return Episode(MARKUP, MARKUP, "train", task, outcome="scored", reward=0.5, calls=[call], **texts)


def write_run(path, lr=0.001):
    folder = RunFolder(path)
    (checkpoint := folder.checkpoints.folder / "step-000003").parent.mkdir(parents=True)
    folder.rewind(None, {}, {"model": {"path": MARKUP}, "train": {"steps": 3, "lr": lr}})
    checkpoint.mkdir()
    shutil.copy(TOKENIZER_FILE, checkpoint)
    for (stage, step), rewards in VALIDATIONS.items():
        groups = [make_group(f"val-{step or stage}-{n}", f"Held out {n}", [r]) for n, r in enumerate(rewards)]
        folder.episodes.put(step, "val", stage, [episode for group in groups for episode in group])
        result = Evaluation(stage, step, sum(rewards) / 3, 3, 0, 0, {})
        folder.validation_log.append(Validation(result).as_row())
    folder.episodes.put(1, "train", "rl", [episode_of_markup()])
    for step, question, rewards in [(2, "Up 50% in a_b?", [0, 1, -1, None]), (3, "Which city?", [1, 0.25])]:
        folder.episodes.put(step, "train", "rl", make_group(f"train-{step}", question, rewards))
    for step in (1, 2, 3):
        row = {"step": step, "reward_mean": step / 4, "entropy": 1 / step, "kl": None, "no_signal_share": 1.0}
        folder.metrics.append(row | {"scores": {MARKUP: step}, "step_s": 4, "sample_s": 3, "learn_s": 1})
    return path


def new_run(path, settings=None):
    path.mkdir(parents=True, exist_ok=True)
    (folder := RunFolder(path)).rewind(None, {}, settings or {})
    return folder


def write_curve(path, rewards):
    rows = [{"step": step, "reward_mean": reward} for step, reward in enumerate(rewards, 1)]
    new_run(path, {"run_dir": str(path)}).metrics.replace(rows)
    return path


def long_episode(group_id, member, turns=30, parts_at=12):
    """Each turn reads 5 KB from a tool. The episodes of a group are the same before the turn `parts_at`."""
    messages, calls = [{"role": "user", "content": "Find the fault."}], []
    for turn in range(turns):
        name = f"file-{turn}" if turn < parts_at else f"file-{turn}-of-{member}"
        function = {"name": "read", "arguments": name}
        tool_calls = [{"id": f"{member}-{turn}", "type": "function", "function": function}]
        calls.append(
            make_call("agent", messages, f"I will read {name}", tool_calls=tool_calls, advantage=0.5)
        )
        result = "".join(f"{name} line {line:03}: {'text ' * 5}\n" for line in range(100))
        messages = [*messages, {"role": "assistant", "content": None, "tool_calls": tool_calls}]
        messages.append({"role": "tool", "content": result})
    scored = {"outcome": "scored", "reward": member / 16, "calls": calls}
    return Episode(f"{group_id}-{member}", group_id, "train", {"question": "Where is the fault?"}, **scored)


def read_group(path, step, group_id):
    """Its episodes, as the page gets them."""
    episodes = Episodes(*Run.open_all([path]))
    (group,) = (
        group for group in episodes.groups(EpisodeRange(step))["found"] if group["group_id"] == group_id
    )
    return [episodes.episode(number) for number, *_ in group["episodes"]]


def write_run_with_images(path):
    folder = RunFolder(path)
    folder.checkpoints.folder.mkdir(parents=True)
    folder.rewind(None, {}, {})
    chart, screen, drawn = map(as_url, IMAGE_FILES)
    group = make_group("train-1", [image_part(chart), text_part("Which bar?")], [0, 1])
    for episode in group:
        episode.task, episode.answer = {"image": chart, "logo": SVG}, {"drawn": drawn}
        episode.calls[1].messages[-1]["content"] = [text_part("Zoomed"), image_part(screen)]
    folder.episodes.put(1, "train", "rl", group)
    folder.metrics.append({"step": 1, "reward_mean": 0.5})
    return path


@contextlib.contextmanager
def served(*paths, port=0):
    """Gives the dashboard's URL."""
    runs, urls, done = Run.open_all(paths), queue.Queue(), threading.Event()

    async def serve():
        async with serving(runs, "127.0.0.1", port) as url:
            urls.put(url)
            await asyncio.to_thread(done.wait)

    (thread := threading.Thread(target=asyncio.run, args=[serve()])).start()
    try:
        yield urls.get(timeout=60)
    finally:
        done.set()
        thread.join()


@contextlib.contextmanager
def shown(medium, scratch, *paths):
    """Gives the URL of the runs on a server, or in a report."""
    if medium == "server":
        with served(*paths) as url:
            yield url
    else:
        write_report(Run.open_all(paths), scratch / "report.html")
        yield (scratch / "report.html").as_uri()


def visit(page, url, **state):
    page.goto(f"{url}#{urlencode(state)}")


def chart(page, title):
    return page.locator("figure", has=page.get_by_role("heading", name=title, exact=True))
