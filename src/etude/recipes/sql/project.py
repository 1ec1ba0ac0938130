"""Writes a project folder that `etude train` can run."""

import json
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path

from etude import ConfigError, DataError
from etude.recipes.folder import refuse_existing, write_new_files
from etude.recipes.sql.data.demonstrations import is_answerable, make_demonstrations
from etude.recipes.sql.data.generated import generate
from etude.recipes.sql.data.query_log import MODEL_LABELLED, QueryLog, read_log
from etude.recipes.sql.data.screening import Screened, screen
from etude.recipes.sql.data.sources import Problem, Record, RecordSplits, read_bird, read_own, read_spider
from etude.recipes.sql.presets import PRESETS, Preset

CONFIG = "config.toml"
_GENERATED_DATABASE = "company.sqlite"
_LEFT_OUT = "left_out.jsonl"
_FILES = [CONFIG, "agent.py", "train.jsonl", "val.jsonl", "demonstrations.jsonl", _LEFT_OUT]
_SCORER, _BIRD_SCORER = "etude.recipes.sql.scorer:score", "etude.recipes.sql.scorer:score_bird"

_CONFIG_START = """\
run_dir = "runs/{name}"
seed = {seed}

[data]
train = "train.jsonl"
{val}hidden = ["query"]  # the gold query: the scorer sees it and the agent does not

[agent]
function = "agent.py:solve"
scorer = "{scorer}"
"""


def create_project(
    folder: Path,
    preset: str = "fast",
    spider: Path | None = None,
    database: str | Path | None = None,
    questions: Path | None = None,
    bird: Path | None = None,
    log: QueryLog | None = None,
) -> str:
    """Takes a benchmark's folder, or a database with questions or a log, or no data. Returns a summary."""
    if preset not in PRESETS:
        raise ConfigError(f"There is no preset {preset!r}. Choose one of: {', '.join(PRESETS)}.")
    if sum(map(bool, [spider, bird, database or questions or log])) > 1 or (questions and log):
        raise ConfigError(
            "Two kinds of data were given. Give either --spider, --bird, or --database with one "
            "of --questions and --queries."
        )
    if (database is None) != ((questions or log) is None):
        raise ConfigError(f"--database and --{'queries' if log else 'questions'} go together. Give both.")
    refuse_existing(folder, _FILES)  # before the slow part
    if spider:
        return _write(folder, PRESETS[preset], read_spider(spider))
    if bird:
        return _write(folder, PRESETS[preset], read_bird(bird))
    if database is not None and questions:
        return _write(folder, PRESETS[preset], read_own(database, questions))
    if database is not None and log:
        return _write(folder, PRESETS[preset], read_log(database, log))
    return create_generated_project(folder, PRESETS[preset], seed=0)


def create_generated_project(folder: Path, preset: Preset, seed: int) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        database = Path(scratch, _GENERATED_DATABASE)
        return _write(folder, preset, generate(database, seed), seed, bundled=database)


def _write(
    folder: Path, preset: Preset, source: RecordSplits, seed: int = 0, bundled: Path | None = None
) -> str:
    """The `bundled` database is copied into the project. Others stay where they are."""
    train = screen(source.train, training=True, bird=source.bird)
    val = screen(source.val, training=False, bird=source.bird)
    train.left_out.extend(source.left_out)
    if not train.kept:
        record, problem = train.left_out[0]
        raise DataError(
            f"No record can be trained on. The first is record {record.number} of {record.file}: "
            f"{': '.join(filter(None, problem))}. Check that the questions and the databases belong together."
        )
    demonstrations = make_demonstrations(train.kept, preset.options, preset.demonstrations, seed, source.bird)
    config = _CONFIG_START.format(
        name=preset.name,
        seed=seed,
        scorer=_BIRD_SCORER if source.bird else _SCORER,
        val='val = "val.jsonl"\n' if val.kept else "",
    )
    files = {
        "agent.py": resources.files("etude.recipes.sql").joinpath("agent.py").read_bytes(),
        "train.jsonl": _json_lines(_task(record, bundled) for record in train.kept),
        "val.jsonl": _json_lines(_task(record, bundled) for record in val.kept),
        "demonstrations.jsonl": _json_lines(demonstrations),
        _LEFT_OUT: _json_lines(_listing(*entry) for entry in train.left_out + val.left_out),
        _GENERATED_DATABASE: bundled.read_bytes() if bundled else b"",
        CONFIG: (config + preset.settings).encode(),  # last, so that it marks a complete project
    }
    write_new_files(folder, {name: content for name, content in files.items() if content})
    lines = [
        f"Wrote a SQL project with the {preset.name} preset to {folder}",
        _describe("Training", train),
        _describe("Validation", val),
        f"Demonstrations: {len(demonstrations)}",
    ]
    if written := sum(r.other_fields.get("question_source") == MODEL_LABELLED for r in train.kept + val.kept):
        lines.append(
            f"Questions that are {MODEL_LABELLED}: {written}. Read and correct them before training."
        )
    if doubtful := sum("not_in_question" in record.other_fields for record in train.kept + val.kept):
        lines.append(f"{doubtful} of them lack a text that their query looks for: see their not_in_question.")
    options = preset.options
    if missed := sum(not is_answerable(record, options) for record in train.kept):
        lines.append(
            f"Only part of a large schema is shown, and for {missed} of the training tasks it lacks a table "
            "of the gold query. To show more, raise agent.options.max_columns."
        )
    if files[_LEFT_OUT]:
        lines.append(f"The records left out are listed in {folder / _LEFT_OUT}")
    return "\n".join(lines)


def _task(record: Record, bundled: Path | None) -> dict[str, object]:
    database = bundled.name if bundled else str(record.database)
    task = {"db_id": record.db_id, "database": database, "question": record.question, "query": record.query}
    return task | record.other_fields


def _listing(record: Record, problem: Problem) -> dict[str, object]:
    fields = {"db_id": record.db_id, "question": record.question, "query": record.query}
    listing = {"file": record.file, "record": record.number, **problem._asdict(), **fields}
    return listing | {name: value for name, value in record.other_fields.items() if name not in listing}


def _json_lines(rows: Iterable[Mapping[str, object]]) -> bytes:
    text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    return text.encode(errors="backslashreplace")  # a path that is not UTF-8 becomes JSON escapes


def _describe(title: str, screened: Screened) -> str:
    files = " and ".join(dict.fromkeys(record.file for record in screened.kept))
    reasons = Counter(problem.reason for _, problem in screened.left_out)
    left_out = ", ".join(f"{count} {reason}" for reason, count in reasons.most_common())
    kept = f"{title} tasks: {len(screened.kept)}" + (f" ({files})" if files else "")
    return f"{kept}; left out: {left_out}" if left_out else kept
