import contextlib
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etude import ConfigError
from etude.config.loading import load_config

TOML = """\
run_dir = "runs/北京"

[model]
path = "org/model"

[data]
train = "train.jsonl"
val = "val.jsonl"

[agent]
function = "agent.py:solve"
options = { depth = 2 }

[warm_start]
data = "demos.jsonl"
steps = 2

[[services]]
name = "env"
command = ["serve", "{port}"]

[train]
epochs = 3
"""


def load(folder, *overrides, text=TOML, encoding="utf-8"):
    (folder / "etude.toml").write_bytes(text.encode(encoding))
    return load_config(folder / "etude.toml", overrides)


def problems(folder, *overrides, **options):
    with pytest.raises(ConfigError) as raised:
        load(folder, *overrides, **options)
    return str(raised.value).replace(f"{folder}/", "").splitlines()


def test_importing_is_light():
    code = (
        "import sys, etude, etude.data, etude.config.loading; print({'torch', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_the_same_config(tmp_path, encoding):
    assert load(tmp_path, text=TOML.replace("\n", "\r\n"), encoding=encoding) == load(tmp_path)


def test_paths_start_at_the_file_in_overrides_too(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/etude.toml").write_text(TOML, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    config = load_config("sub/etude.toml", ["data.val=other.csv"])
    assert config.base_dir == tmp_path / "sub"
    assert (config.run_dir, config.data.val) == (tmp_path / "sub/runs/北京", tmp_path / "sub/other.csv")


@pytest.mark.parametrize("value", ['["a.jsonl.gz", "shards/*.parquet"]', "[a.jsonl.gz,shards/*.parquet]"])
def test_data_may_be_a_list_of_paths_and_patterns(tmp_path, value):
    config = load(tmp_path, f"data.train={value}", f"warm_start.data={value}", "data.val=[ab].csv")
    assert config.data.train == [tmp_path / "a.jsonl.gz", tmp_path / "shards/*.parquet"]
    assert config.warm_start.data == config.data.train
    assert config.data.val == tmp_path / "[ab].csv"
    assert config.model_dump(mode="json")["data"]["train"] == list(map(str, config.data.train))


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("train.lr=1e-5", 1e-5),
        ("sampling.temperature=.5", 0.5),
        ("model.path=123", "123"),
        ('model.path="none"', "none"),
        ("model.device=cpu", "cpu"),
        ('data.hidden=["a", "b"]', ["a", "b"]),
        ("data.hidden=[a,b]", ["a", "b"]),
        ("train.roles=write", ["write"]),
        ("model.chat_template_kwargs.enable_thinking=False", False),
        ("agent.options.new.url=http://x/?a=b", "http://x/?a=b"),
        ("agent.options.day=2024-03-01", "2024-03-01"),
        ("agent.options={ n = [1] }", {"n": [1]}),
        ("services.0.port=1", 1),
        ("services.0.env.DEBUG=1", "1"),
        ("data.val=none", None),
        ("warm_start=None", None),
        ("validation.limit=none", None),
        ("train.epochs=none", None),
        ("services=none", []),
    ],
)
def test_an_override_is_read_as_its_setting_needs(tmp_path, override, expected):
    value = load(tmp_path, override).model_dump()
    for part in override.partition("=")[0].split("."):
        value = value[int(part) if part.isdigit() else part]
    assert (value, type(value)) == (expected, type(expected))


def test_steps_and_epochs_replace_each_other_unless_both_are_overridden(tmp_path):
    config = load(tmp_path, "train.steps=5", "warm_start.epochs=2")
    assert (config.train.steps, config.train.epochs) == (5, None)
    assert (config.warm_start.steps, config.warm_start.epochs) == (None, 2)
    assert "both set" in problems(tmp_path, "train.steps=5", "train.epochs=1")[0]


def test_unsetting_inside_an_absent_section_does_not_create_it(tmp_path):
    assert load(tmp_path, "warm_start=none", "warm_start.steps=none").warm_start is None


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.steps", "write it as key.sub=value"),
        ("train.stpes=none", "Did you mean train.steps?"),
        ("validaton.temperature=1", "Did you mean validation.temperature?"),
        ("--train.steps=1", "Did you mean train.steps?"),
        ("lr=1", "Did you mean train.lr?"),
        ("services.1.port=1", "services has 1 entries"),
        ("agent.options.depth.x=1", "agent.options.depth is one value"),
        ("agent.options.effort=none", "nothing to unset"),
        ("train.steps=many", "train.steps: found 'many'. Write a whole number."),
        ("train.lr=0", "train.lr: found 0. It must be greater than 0."),
        ("train.group_size=1", "train: GRPO compares"),
        ("model.path=none", "model.path: missing. Add it. A Hugging Face model name"),
        ("agent=none", "agent: missing. Add a section [agent] with function."),
        ("run_dir=~no-such-user/x", "a path cannot be used"),
    ],
)
def test_a_bad_override_is_explained(tmp_path, override, message):
    [problem] = problems(tmp_path, override)
    assert message in problem


def test_all_problems_come_at_once_and_a_misspelt_key_counts_once(tmp_path):
    text = TOML.replace("function", "funtion") + 'temperature = 0.7\nlr = "1e-5"\nseed = 1\n'
    assert problems(tmp_path, "oops", text=text) == [
        "Override 'oops': write it as key.sub=value, with no spaces around the =.",
        "etude.toml: agent.funtion: unknown setting. Did you mean agent.function?",
        "etude.toml: train.lr: found '1e-5'. Write a number, without quotes.",
        "etude.toml: train.temperature: unknown setting. Did you mean sampling.temperature?",
        "etude.toml: train.seed: unknown setting. Did you mean seed?",
    ]


@pytest.mark.parametrize(
    ("old", "new", "start", "fix"),
    [
        ('"train.jsonl"', "“train.jsonl”", "etude.toml, line 7", "curly quotes"),
        ('"train.jsonl"', r'"C:\Users\me\x.jsonl"', "etude.toml, line 7", "write paths with /"),
        ('"train.jsonl"', "[]", "etude.toml: data.train", "or a list of them"),
        ('"train.jsonl"', '["a.csv", 3]', "etude.toml: data.train", "or a list of them"),
        ('"train.jsonl"', r'["a.csv", "data\train.jsonl"]', "etude.toml: data.train", "write paths with /"),
        ('"train.jsonl"', r'"data\train.jsonl"', "etude.toml: data.train", "write paths with /"),
        ('"train.jsonl"', "train.jsonl", "etude.toml, line 7", 'Put text in "quotes"'),
        ("epochs = 3", "epochs =\xa03", "etude.toml, line 23", "no-break space"),
        ("epochs = 3", "epochs = 0,5", "etude.toml, line 23", "as 0.5"),
        ("epochs = 3", "epochs = 3\nepochs = 4", "etude.toml, line 24", "once"),
        ("epochs = 3", "roles = [", "etude.toml, line 23", "not valid TOML"),
        ("[[services]]", "[services]", "etude.toml: services", "[[services]]"),
    ],
)
def test_a_syntax_error_in_the_file_gets_its_place_and_fix(tmp_path, old, new, start, fix):
    [problem] = problems(tmp_path, text=TOML.replace(old, new))
    assert problem.startswith(f"{start}: ")
    assert fix in problem


def test_a_missing_or_undecodable_file_is_a_config_error(tmp_path):
    [problem] = problems(tmp_path, text="\n# café", encoding="cp1252")
    assert problem.startswith("etude.toml, line 2: byte 0xE9")
    with pytest.raises(ConfigError, match=r"Did you mean etude\.toml"):
        load_config(tmp_path / "etude.tml")


NAMES = ["train", "steps", "services", "0", "env", "agent", "options", "model", "path", "data", "hidden", ""]
VALUES = ["none", "1", "[]", "{}", "[1]", "[{}]", '"\\u0000"', "nan", "2024-01-01", "1\nx=2", "{a={b=1}}"]


@settings(max_examples=300)
@given(
    overrides=st.lists(
        st.tuples(
            st.lists(st.sampled_from(NAMES), min_size=1, max_size=4).map(".".join),
            st.sampled_from(VALUES) | st.text(),
        ).map("=".join),
        max_size=3,
    ),
    edits=st.dictionaries(st.integers(0, 22), st.sampled_from([*TOML.splitlines(), "train = 1"]) | st.text()),
)
def test_any_input_gives_a_config_or_our_error(tmp_path_factory, overrides, edits):
    edited = "\n".join(edits.get(number, line) for number, line in enumerate(TOML.splitlines()))
    for text in (TOML, edited):
        with contextlib.suppress(ConfigError):
            assert load(tmp_path_factory.getbasetemp(), *overrides, text=text).run_dir.is_absolute()


def test_a_link_to_a_data_file_keeps_its_extension(tmp_path):
    (tmp_path / "blob").touch()
    names = ["train.jsonl", "val.jsonl", "demos.jsonl"]
    for name in names:
        (tmp_path / name).symlink_to("blob")
    config = load(tmp_path)
    assert [path.name for path in (config.data.train, config.data.val, config.warm_start.data)] == names


def test_speculate_is_auto_or_a_boolean_and_true_needs_the_embedded_sampler(tmp_path):
    values = [
        load(tmp_path, f"sampling.speculate={text}").sampling.speculate for text in ("auto", "true", "False")
    ]
    assert values == ["auto", True, False]
    assert 'found 1. Write "auto", or true or false' in problems(tmp_path, "sampling.speculate=1")[-1]
    remote = ["sampler.engine=vllm", 'sampler.urls=["http://127.0.0.1:1"]']
    assert load(tmp_path, *remote).sampling.speculate == "auto"
    assert "cannot speculate on vllm" in problems(tmp_path, *remote, "sampling.speculate=true")[-1]
