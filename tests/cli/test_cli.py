"""Tests of the command line's imports, flags, errors and exit."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support import make_pair, run_cli, run_cli_process, write_jsonl

import prefsmith
from prefsmith.cli.commands import app
from prefsmith.core.settings.training import CurateSettings


@pytest.mark.parametrize(
    "arguments", [["--help"], ["curate", "--help"], ["clean", "in.jsonl", "-o", "out.jsonl"]]
)
def test_help_and_clean_do_not_import_slow_libraries(tmp_path, arguments):
    write_jsonl(tmp_path / "in.jsonl", [make_pair()])
    command = [sys.executable, "-X", "importtime", "-m", "prefsmith", *arguments]
    import_log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    imported_modules = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert "typer" in imported_modules and not imported_modules & {
        "torch",
        "transformers",
        "scipy",
        "matplotlib",
    }


def test_every_command_is_an_exported_function():
    assert all(callable(getattr(prefsmith, command.name)) for command in app.registered_commands)


def test_every_setting_has_a_flag():
    help_text = run_cli("curate", "--help").stdout
    assert all(f"--{name.replace('_', '-')} " in help_text for name in CurateSettings.model_fields)


def test_invalid_settings_are_reported_together():
    error = run_cli(
        "train", "a.jsonl", "--model", "m", "-o", "o", "--epochs", 0, "--learning-rate", "nan"
    ).error
    assert "--epochs 0: input should be greater than or equal to 1" in error
    assert "--learning-rate nan" in error


def test_mistyped_keyword_gets_a_suggestion_without_its_value():
    with pytest.raises(prefsmith.PrefsmithError, match=r"`epoch`: no such setting \(did you mean `epochs`"):
        prefsmith.train("a.jsonl", "m", "o", epoch=2)
    with pytest.raises(prefsmith.PrefsmithError, match="did you mean `against`"):
        prefsmith.clean("a.jsonl", "b.jsonl", aginst="all")
    with pytest.raises(prefsmith.PrefsmithError, match=r"^`api_key`: no such setting\.$"):
        prefsmith.RewardModel("m", api_key="sk-1")


def test_long_help_starts_with_the_common_flags():
    help_text = run_cli("curate", "--help").stdout
    common_section = help_text.partition("\nCommon options:\n")[2].partition("\n\n")[0]
    common_flags = re.findall(r"^  (?:-o, )?(--[\w-]+)", common_section, re.MULTILINE)
    assert common_flags == [
        "--gold",
        "--test",
        "--model",
        "--output",
        "--tune",
        "--judge",
        "--verifier",
        "--verify",
    ]
    assert help_text.index("Common options:") < help_text.index("Training:") < help_text.index("--epochs")


def test_version_is_that_of_the_package():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert run_cli("--version").stdout == f"prefsmith {project['version']}\n"


def test_fast_exit_preserves_output_exit_code_and_exit_handlers(tmp_path):
    (tmp_path / "program.py").write_text(
        "import atexit, pathlib, prefsmith, prefsmith.cli\n"
        "prefsmith.prompts = lambda *_, **__: atexit.register(pathlib.Path('mark').touch) and {'done': 1}\n"
        "prefsmith.cli.main()"
    )
    options = {"cwd": tmp_path, "text": True, "env": os.environ | {"PYTHONUNBUFFERED": ""}}
    command = [sys.executable, "program.py", "prompts", "-o", "out", "--json"]
    assert subprocess.check_output(command, **options) == '{"done":1}\n'
    assert (tmp_path / "mark").exists()
    assert "Usage" in run_cli_process("--help", env=options["env"]).stdout
    with Path("/dev/full").open("w") as full_device:
        process = subprocess.run(command, stdout=full_device, stderr=subprocess.PIPE, **options)
    assert process.returncode == 2 and process.stderr.startswith("Error: [Errno 28]")
