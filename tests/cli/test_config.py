"""Tests of `--config`, and of the config file that a run saves."""

import shutil
import tomllib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mock_hub import serve_hub
from mock_judges import PERFECT_JUDGE, serve_judge
from support import generate_learnable_pairs, read_jsonl, run_cli, write_jsonl

import prefsmith
from prefsmith.cli.commands import app
from prefsmith.cli.config_files import read_config, save_config
from prefsmith.core.settings.base import InputNames

PAIRS = generate_learnable_pairs(30)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working directory, which has a sibling named `elsewhere`."""
    for name in ("project/data", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    write_jsonl(Path("data/pairs.jsonl"), PAIRS)
    return tmp_path / "project"


def run_with_config(command, text, *flags):
    Path("run.toml").write_text(text)
    return run_cli(command, "--config", "run.toml", "--json", *flags)


def test_every_command_reads_a_config(project):
    for command in app.registered_commands:
        assert f"{command.name} has no setting 'xyz'" in run_with_config(command.name, "xyz = 1").error


def test_flags_override_the_table_which_overrides_the_top_level(project):
    text = "pii = 'off'\n"  # `budget` has no such setting.
    text += "gold-pairs = 1\nsilver_pairs = 2\npool-pairs = 3\n[budget]\nsilver-pairs = 20\npool_pairs = 30\n"
    stages = run_with_config("budget", f"{text}[train]\nepochs = 2", "--pool-pairs", 300).json["stages"]
    assert [stage["pairs"] for stage in stages.values()] == [1, 20, 300]


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("test_shar = 0.2", "no setting 'test_shar' (did you mean `test-share`?)"),
        ("[claen]\npii = 'off'", "did you mean `clean`"),
        ("[train]\nepochs = 2", "no [clean] table"),
        ("epochs = 2", "clean has no setting 'epochs'"),
        ("[clean]\nepochs = 2", "clean has no setting 'epochs'"),
        ("epoch = 2\n[clean]", "no command has the setting 'epoch' (did you mean `epochs`?)"),
        ("pii-grade = 1\npii_grade = 2", "another spelling"),
        ("output = 5", "output: input is not a valid path"),
        ("inputs = [{a = 1}]", "inputs: input should be a valid string"),
        ("inputs = 'data'\noutput = 'out.jsonl'\npii-grade = 9", "--pii-grade 9"),
        ("pii = off", "not TOML"),
        ("config = 'run.toml'", "no setting 'config'"),
    ],
)
def test_invalid_config_is_refused(project, text, expected_error):
    assert expected_error in run_with_config("clean", text).error


def test_relative_paths_start_at_the_file_and_flags_at_the_working_directory(project, monkeypatch):
    write_jsonl(Path("data/renamed.jsonl"), [{"q": "Why?", "good": "Because.", "bad": "No."}])
    columns = "[columns]\nprompt = 'q'\nchosen = 'good'\nrejected = 'bad'"
    Path("run.toml").write_text(f"inputs = 'data/re*.jsonl'\noutput = 'out.jsonl'\n{columns}")
    Path("missing.toml").write_text("inputs = ['local.jsonl']\noutput = 'out.jsonl'")
    monkeypatch.chdir("../elsewhere")
    write_jsonl(Path("local.jsonl"), PAIRS)
    assert run_cli("clean", "--config", "../project/run.toml", "--json").json["kept"] == 1
    assert run_cli("clean", "--config", project / "run.toml", "-o", "here.jsonl").status == 0
    assert read_jsonl(project / "out.jsonl") == read_jsonl(Path("here.jsonl"))
    assert (
        "project/local.jsonl does not exist" in run_cli("clean", "--config", "../project/missing.toml").error
    )


def test_saved_config_repeats_a_run_after_the_project_moves(project, monkeypatch):
    write_jsonl(Path("benchmark.jsonl"), [{"prompt": "Question 0-3"}])
    flags = ["--against", "mine=benchmark.jsonl", "--test-output", "out/test.jsonl", "--test-share", 0.3]
    expected = run_cli("clean", project / "data", "-o", "out/train.jsonl", "--seed", 7, *flags, "--json").json
    assert expected["dropped"] == {"contaminated": 1}
    moved_directory = shutil.move(project, project.with_name("moved"))
    monkeypatch.chdir(project.with_name("elsewhere"))
    contents = {path: path.read_bytes() for path in Path(moved_directory, "out").iterdir()}
    for name in ("train.jsonl", "test.jsonl"):
        Path(moved_directory, "out", name).unlink()
    assert run_cli("clean", "--config", "../moved/out/train.jsonl.config.toml").status == 0
    for path, content in contents.items():
        assert path.read_bytes() == content or path.name.endswith("dropped.jsonl"), path
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("command", "output", "compared_file"),
    [
        ("train data --model model --tune head --normalize-to data", "new", "new/model.safetensors"),
        ("score model data --max-tokens 60", "out/scores.jsonl", None),
        ("judge data --judge mock@{url},samples=1", "out/judged.jsonl", None),
        ("recipe mix.toml --input pairs=data", "out/mix.jsonl", None),
        ("eval model --benchmark mine=data", "out/eval", "out/eval/scores/*"),
    ],
)
def test_saved_config_repeats_each_command(
    project, monkeypatch, tiny_reward_model, command, output, compared_file
):
    Path("model").symlink_to(tiny_reward_model)
    Path("mix.toml").write_text("[[source]]\nname = 'pairs'\ndata = 'overridden.jsonl'")
    with serve_judge(PERFECT_JUDGE) as judge:
        name, *arguments = command.format(url=judge.url).split()
        assert run_cli(name, *arguments, "-o", output, "--json").json
        monkeypatch.chdir("../elsewhere")
        assert run_cli(name, "--config", f"../project/{output}.config.toml", "-o", output, "--json").json
    [expected], [actual] = (directory.glob(compared_file or output) for directory in (project, Path()))
    assert actual.read_bytes() == expected.read_bytes()


def test_saved_config_never_replaces_a_file_of_the_user(project):
    def run_clean(seed):
        assert run_cli("clean", "data", "-o", "out.jsonl", "--seed", seed).status == 0
        paths = sorted(Path().glob("out.jsonl.config*"), key=lambda path: path.stem)
        return [tomllib.loads(path.read_text())["clean"]["seed"] for path in paths]

    assert run_clean(1) == [1] and run_clean(2) == [2]
    path = Path("out.jsonl.config.toml")
    path.write_text(path.read_text().replace("seed = 2", "seed = 9"))
    assert run_clean(3) == [9, 3] and run_clean(4) == [9, 4]


def test_failed_run_or_preview_saves_no_config(project):
    assert "Nothing was written" in run_cli("clean", "data", "--preview").stdout
    assert run_cli("clean", "data", "--preview", "-o", "out.jsonl", "--json").json["table_count"] == 1
    assert "--preview" in run_cli("clean", "data").error
    assert run_cli("clean", "missing.jsonl", "-o", "out.jsonl").error and not list(Path().glob("*.toml"))


def test_saved_config_keeps_names_and_removes_credentials(project):
    names = {
        "model": ["owner/name", "gpt2", "hf:owner/name:subset@train[:5]"],
        "judge": ["gpt@https://example.com/v1,key=MY_KEY,price=1/2"],
        "benchmark": ["rewardbench", "all"],
    }
    Path("rewardbench").mkdir()
    urls = ["name@https://ana:p@ss@example.com/v1?api_key=k#k", "HTTP://token@example.com"]
    types = dict.fromkeys([*names, "filter_model"], InputNames) | {"output": Path}
    save_config("eval", names | {"filter_model": urls, "output": Path("runs/1")}, types)
    assert read_config(Path("runs/1.config.toml"), "eval", types, {"eval": types}) == names | {
        "filter_model": ["name@https://example.com/v1", "HTTP://example.com"],
        "output": "runs/1",
    }


def test_any_text_survives_saving(project):
    @settings(max_examples=20)
    @given(st.text(st.characters(codec="utf-8", exclude_characters=":")))
    def check_round_trip(text):
        types = {"output": Path, "lead": str}
        save_config("judge", {"output": "out", "lead": text}, types)
        assert read_config(Path("out.config.toml"), "judge", types, {"judge": types})["lead"] == text

    check_round_trip()


def test_workspace_resets_settings_and_saves_its_whole_job(project, monkeypatch, tiny_base):
    """Without gold, each run stops at the first queue, which is quick."""
    write_jsonl(Path("pool.jsonl"), generate_learnable_pairs(200, seed=1))
    flags = ["--folds", 3, "--train-pairs", 20, "--preset", "v2-dev", "--shard", "--tune", "head"]
    with serve_hub(monkeypatch) as hub:
        outcome = run_cli(
            "curate", "pool.jsonl", "--model", tiny_base, "-o", "ws", *flags, "--push-to-hub", "m"
        )
    assert "--shard has no effect in one process" in outcome.stderr
    assert "Nothing was uploaded" in outcome.stderr and not hub.repositories["model"]["ana/m"].files
    assert "did you mean `train_pairs`" in run_cli("curate", "ws", "--reset", "trainpairs").error
    assert "also given" in run_cli("curate", "ws", "--reset", "seed", "--seed", 1).error
    assert "--folds 3" in run_cli("curate", "ws", "--reset", "folds").error
    flags = ["--reset", "train-pairs", "--reset", "preset", "--reset", "shard", "--add-pool", "data"]
    assert run_cli("curate", "ws", *flags).status == 0
    assert tomllib.loads(Path("ws.config.toml").read_text())["curate"] == {
        **{"pool": ["pool.jsonl"], "add-pool": ["./data"], "model": str(tiny_base)},
        **{"output": "./ws", "folds": 3, "tune": "head"},
    }
    monkeypatch.chdir("../elsewhere")
    assert run_cli("curate", "--config", "../project/ws.config.toml", "-o", "copy").status == 0
    assert Path("copy/workspace.json").read_text() == (project / "ws/workspace.json").read_text()


@pytest.mark.slow
def test_finished_workspace_is_pushed_and_repeated(project, monkeypatch, tiny_base):
    write_jsonl(Path("gold.jsonl"), generate_learnable_pairs(40, seed=2))
    arguments = ["curate", "data", "--gold", "gold.jsonl", "--model", tiny_base, "--tune", "head", "--json"]
    with serve_hub(monkeypatch) as hub:
        expected = run_cli(*arguments, "-o", "ws", "--folds", 3, "--push-to-hub", "model").json
        assert run_cli("push", "ws/curated", "pairs").status == 0
        assert "Cannot push" in run_cli("push", "ws/decisions", "pairs").error
    assert list(hub.repositories["dataset"]["ana/pairs"].files.values()) == [
        path.read_bytes() for path in sorted(Path("ws/curated").glob("*.parquet"))
    ]
    model_files = hub.repositories["model"]["ana/model"].files
    assert not any("dropped" in name for name in model_files)
    assert not any(str(project.parents[1]).encode() in content for content in model_files.values())
    monkeypatch.chdir("../elsewhere")
    actual = run_cli("curate", "--config", "../project/ws.config.toml", "-o", "copy", "--json").json
    assert (actual["pool"], actual["test"]) == (expected["pool"], expected["test"])
    assert Path("copy/model/model.safetensors").read_bytes() == model_files["model.safetensors"]

    result = prefsmith.curate("copy")
    assert len(repr(result).splitlines()) < 16 and result.test.verdict[:100] in repr(result)
    tables = {name: result.to_pandas(name) for name in result.table_names}
    assert len(result.to_arrow()) == len(tables["curated"]) >= result.pool.kept
    assert tables["test.accuracy"].set_index("name")["low"]["curated"] == result.test.accuracy["curated"].low
