"""Tests of `push` and `--push-to-hub`, with the real client and a mock of the Hub."""

import json

import pytest
from mock_hub import Repository, serve_hub
from support import generate_learnable_pairs, make_pair, run_cli, write_jsonl

import prefsmith

PAIRS = generate_learnable_pairs(20)
DROPPED_PAIR = make_pair("A dropped prompt", "Same", "Same")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "pairs.jsonl", [*PAIRS, DROPPED_PAIR])
    with serve_hub(monkeypatch) as hub:
        yield hub


def run_clean(*flags):
    return run_cli("clean", "pairs.jsonl", "-o", "out.parquet", "--json", *flags)


def download_files(repository, directory):
    for name, content in repository.files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def test_dataset_is_private_and_has_only_its_splits_and_card(hub, tmp_path):
    result = run_clean("--test-output", tmp_path / "held-out.parquet", "--push-to-hub", "pairs").json
    repository = hub.repositories["dataset"]["ana/pairs"]
    assert repository.is_private and result["dropped"]
    assert repository.files == {
        "data/train.parquet": (tmp_path / "out.parquet").read_bytes(),
        "data/test.parquet": (tmp_path / "held-out.parquet").read_bytes(),
        "README.md": (tmp_path / "out.parquet.card.md").read_bytes(),
    }
    assert tmp_path.name.encode() not in repository.files["README.md"]
    assert "push" not in (tmp_path / "out.parquet.config.toml").read_text()

    repository.files["NOTES.md"] = b"The owner's file."
    prefsmith.clean("pairs.jsonl", "out.jsonl.gz")
    assert prefsmith.push("out.jsonl.gz", "ana/pairs").private
    assert repository.files.keys() == {"data/train.jsonl.gz", "README.md", "NOTES.md"}


def test_model_loads_and_has_no_dropped_row_or_local_path(hub, tmp_path, tiny_base):
    write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "An unrelated benchmark prompt"}])
    flags = ["--tune", "head", "--cache", tmp_path / "cache", "--against", tmp_path / "prompts.jsonl"]
    arguments = ["train", tmp_path / "pairs.jsonl", "--model", tiny_base, "-o", tmp_path / "model", *flags]
    assert run_cli(*arguments, "--push-to-hub", "ana/model", "--json").json["dropped"]
    (tmp_path / "model" / ".env").write_text("A file of the user's.")
    files = run_cli("push", "model", "ana/model", "--json").json["files"]
    repository = hub.repositories["model"]["ana/model"]
    assert repository.is_private and repository.files.keys() == set(files)
    assert {path.name for path in (tmp_path / "model").iterdir()} - set(files) == {".env", "dropped.jsonl"}
    for name, content in repository.files.items():
        assert str(tmp_path.parent).encode() not in content and b"dropped prompt" not in content, name
    assert json.loads(repository.files["training.json"])["settings"]["tune"] == "head"
    original, copy = (
        prefsmith.score(directory, PAIRS).to_arrow()
        for directory in ("model", download_files(repository, tmp_path / "copy"))
    )
    assert original == copy and "trained_on" in copy.column_names


def test_public_repository_needs_the_flag(hub, tmp_path):
    repository = hub.repositories["dataset"]["ana/pairs"] = Repository(is_private=False)
    assert "is public" in run_clean("--push-to-hub", "ana/pairs").error
    assert not (tmp_path / "out.parquet").exists()
    assert run_clean().json and "is public" in run_cli("push", "out.parquet", "ana/pairs").error
    assert not repository.files and not hub.lfs_objects
    assert run_clean("--push-to-hub", "ana/pairs", "--public").json and repository.files
    assert not prefsmith.push("out.parquet", "ana/new", public=True).private


@pytest.mark.parametrize(
    ("name", "token", "cause"),
    [
        ("ana/pairs", "hf_expired", "Invalid user token"),
        ("ben/new", None, "403"),
        ("ben/read-only", None, "403"),
        ("ana/two words", None, "alphanumeric"),
    ],
)
def test_refusal_precedes_the_work(hub, tmp_path, monkeypatch, name, token, cause):
    hub.repositories["dataset"]["ben/read-only"] = Repository(is_private=True)
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    error = run_clean("--push-to-hub", name).error
    assert cause in error and "hf_" not in error and not (tmp_path / "out.parquet").exists()


def test_failed_upload_names_a_command_that_retries_it(hub):
    hub.refuses_commits = True
    error = run_clean("--test-output", "test.parquet", "--push-to-hub", "ana/pairs").error
    hub.refuses_commits = False
    retry_arguments = error.partition("run: prefsmith ")[2].strip().removesuffix(".").split()
    assert len(run_cli(*retry_arguments, "--json").json["files"]) == 3


def test_secrets_and_dropped_rows_are_refused(hub, tmp_path):
    secret = "ghp_" + "a1B2c3D4e5F6" * 3
    write_jsonl(tmp_path / "pairs.jsonl", [*PAIRS, DROPPED_PAIR, make_pair(chosen=f"Use {secret}")])
    error = run_clean("--push-to-hub", "ana/pairs").error
    assert "row 21 appears to contain" in error and secret not in error
    assert "dropped rows" in run_cli("push", "out.parquet.dropped.jsonl", "ana/pairs").error
    assert "Cannot push" in run_cli("push", ".", "ana/pairs").error
    assert not hub.repositories["dataset"]["ana/pairs"].files and not hub.lfs_objects
    assert run_clean("--push-to-hub", "ana/pairs", "--pii", "redact", "--pii-grade", 3).json["kept"] == 21
