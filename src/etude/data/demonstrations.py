"""Reads the demonstrations of a warm start, and chooses what to learn from them."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from etude.data.conversations import EXAMPLE, Turn, read_turns
from etude.data.episode_rows import is_episode, read_call, require_episode, task_key
from etude.data.files import Files, find_files, name_files, place
from etude.data.message_images import MessageImages, UnusableImage
from etude.data.tasks import read_rows
from etude.errors import DataError
from etude.records import Task

_LABELLED_FALSE = "rows labelled false"


@dataclass(frozen=True)
class Demonstration:
    place: str  # its file and line
    turns: list[Turn]
    is_episode: bool = False


@dataclass
class Demonstrations:
    kept: list[Demonstration] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)  # how many of what, and why
    has_episodes: bool = False
    contents: list[object] = field(default_factory=list)  # of every row, for the run's fingerprint
    unusable_image: str = ""  # the first that kept a row out, and why

    @property
    def warning(self) -> str:
        warnings = []
        if self.left_out[_LABELLED_FALSE]:  # a set of yes-or-no questions would otherwise teach only yes
            warnings.append(
                "Rows of warm_start.data whose 'label' or 'kto_tag' is false are left out as bad replies. "
                "If that field holds the right answer, rename it."
            )
        if self.unusable_image:
            warnings.append(f"Rows whose images cannot be used are left out, first {self.unusable_image}")
        return " ".join(warnings)


def read_demonstrations(
    files: Files, min_reward: float = 1.0, val: Iterable[Task] = (), roles: Collection[str] | None = None
) -> Demonstrations:
    """An episode is kept if it earned `min_reward` on a task outside `val`, with its calls of `roles`."""
    found = Demonstrations()
    val_keys = {task_key(task) for task in val}
    rewards: list[float] = []
    for file in find_files(files):
        rows_before, images = len(found.contents), MessageImages(file)
        for number, row in read_rows(file):
            where = place(file, number)
            try:
                if is_episode(row):
                    turns = _read_episode(row, found, min_reward, val_keys, roles, images)
                    rewards += [row["reward"]] if _is_scored(row) else []
                else:
                    turns = _read_conversation(row, found, images)
            except UnusableImage as error:
                found.left_out["rows with images that cannot be used"] += 1
                found.unusable_image = found.unusable_image or f"{where}: {error}"
                continue
            except DataError as error:
                raise DataError(f"{where}: {error}") from None
            found.kept += [Demonstration(where, turns, is_episode(row))] if turns else []
        if len(found.contents) == rows_before:
            raise DataError(f"{file}: it holds no demonstrations. Add rows such as {EXAMPLE}")
    if not found.kept:
        fix = "Add demonstrations that can be learned."
        if found.unusable_image:
            fix = found.unusable_image
        elif rewards and max(rewards) < min_reward:
            fix = f"The highest reward is {max(rewards):g}; lower warm_start.min_reward."
        elif any("data.val" in reason for reason in found.left_out):
            fix = "Record episodes of the training tasks, as with `etude eval CONFIG data.val=train.jsonl`."
        raise DataError(f"{name_files(files)}: all was left out ({describe_counts(found.left_out)}). {fix}")
    return found


def describe_counts(counts: Counter[str]) -> str:
    return "; ".join(f"{what}: {count:,}" for what, count in counts.items() if count)


def _read_conversation(row: Task, found: Demonstrations, images: MessageImages) -> list[Turn]:
    match row:
        case {"messages": [dict(first), *rest]}:  # as the fingerprints of formats 1 and 2 have it
            found.contents.append([first | {"tools": row["tools"]} if row.get("tools") else first, *rest])
        case _:
            found.contents.append(row)
    if any(str(row.get(name)).lower() == "false" for name in ("label", "kto_tag")):
        found.left_out[_LABELLED_FALSE] += 1
        return []
    if any(_has_media(row, kind) for kind in ("video", "audio")):
        found.left_out["rows with video or sound"] += 1
        return []
    turns = read_turns(row, images)
    found.left_out["turns that are only context"] += sum(not turn.weight for turn in turns)
    return [turn for turn in turns if turn.weight]


def _has_media(row: Task, kind: str) -> bool:
    """LLaVA's `video` has its place marked in the text. Without that, it may be a note of the data set's."""
    return bool(row.get(f"{kind}s") or (row.get(kind) and f"<{kind}>" in str(row)))


def _is_scored(episode: Task) -> bool:
    return episode["outcome"] == "scored" and episode.get("reward") is not None


def _read_episode(
    row: Task,
    found: Demonstrations,
    min_reward: float,
    val_keys: set[str],
    roles: Collection[str] | None,
    images: MessageImages,
) -> list[Turn]:
    require_episode(row)
    found.has_episodes = True
    found.contents.append([row["task"], row.get("reward"), [call["reply"] for call in row["calls"]]])
    if task_key(row["task"]) in val_keys:
        reason = "episodes of tasks in data.val"
    elif not _is_scored(row):
        reason = "failed or unscored episodes"
    elif row["reward"] < min_reward:
        reason = f"episodes with a reward below {min_reward:g}"
    elif not row["calls"]:
        reason = "episodes with no model call"
    else:
        reason = ""
    if reason:
        found.left_out[reason] += 1
        return []
    turns = []
    for call in row["calls"]:
        if roles is not None and call["role"] not in roles:
            found.left_out["calls outside train.roles"] += 1
        elif call.get("trainable") is False:
            found.left_out["calls that were aborted or not trainable"] += 1
        elif not call["messages"]:
            found.left_out["calls whose prompt was token ids"] += 1
        else:
            turns.append(read_call(call, images))
    return turns
