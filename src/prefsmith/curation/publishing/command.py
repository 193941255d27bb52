"""The `push` command: selects the files that are safe to share, and uploads them."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic_core import to_json

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.files import StrPath
from prefsmith.core.progress import log
from prefsmith.core.settings.base import iter_type_parts
from prefsmith.core.settings.data import ReadSettings
from prefsmith.core.settings.training import CurateSettings, TrainSettings
from prefsmith.curation.publishing.repository import HubRepository, RepositoryType
from prefsmith.data.dropped import DROPPED_SUFFIX
from prefsmith.data.reading import Reader
from prefsmith.data.results import Result
from prefsmith.data.text.pii import find_pii_kinds, iter_texts
from prefsmith.training.run_metadata import DROPPED_FILE, MANIFEST_FILE
from prefsmith.workspace.directory import is_workspace


@dataclass(frozen=True)
class PushResult(Result):
    """The result of `push`."""

    url: str
    private: bool
    files: list[str]  # The uploaded paths in the repository.


def push(
    source: StrPath, repository: str, *, test: StrPath | None = None, public: bool = False
) -> PushResult:
    """Upload a trained model or a data set to the Hugging Face Hub, with the token of `hf auth login`.

    Args:
        source: A model from `train`; a workspace, for its model; a file of pairs, with its card; or a
            workspace's `curated` or `training_set` directory.
        repository: `OWNER/NAME`, or `NAME` in the user's account. It is created if it does not exist.
        test: A file of pairs to upload as the data set's test split.
        public: Create a public repository, or allow an existing one. A private repository stays private.

    Returns:
        The repository's URL and the uploaded files.

    Raises:
        PrefsmithError: `source` is none of the above, the pairs contain a secret, the repository is public
            and `public` is false, or the upload fails.
    """
    path = Path(source).expanduser()
    if is_workspace(path):
        path /= "model"
        if not path.exists():
            raise PrefsmithError(f"{source} has no model yet. `prefsmith status` shows the next step.")
    repository_type: RepositoryType = "model" if (path / MANIFEST_FILE).is_file() else "dataset"
    if repository_type == "model":
        if test:
            raise PrefsmithError(f"--test is for data sets, and {source} is a model. Omit it.")
        files = _select_model_files(path)
    else:
        files = _select_split_files(path, "train")
        files |= _select_split_files(Path(test).expanduser(), "test") if test else {}
        if (card_path := Path(f"{path}.card.md")).is_file():
            files["README.md"] = card_path
    hub_repository = HubRepository(repository, repository_type, public)
    if public and hub_repository.is_private:
        log.warning("%s is private, and stays so. Change that in its settings.", hub_repository.url)
    flags = [*(["--test", str(test)] if test else []), *(["--public"] if public else [])]
    retry_command = shlex.join(["prefsmith", "push", str(source), repository, *flags])
    hub_repository.upload_files(files, f"{source} is unchanged. To retry, run: {retry_command}")
    return PushResult(hub_repository.url, hub_repository.is_private, list(files))


def _select_model_files(directory: Path) -> dict[str, Path | bytes]:
    """Return the files that training wrote, without the dropped rows and the manifest's local paths."""
    try:
        manifest = json.loads((directory / MANIFEST_FILE).read_bytes())
        names = [name for name in manifest["files"] if not name.endswith(DROPPED_FILE)]
        base_model = manifest["base_model"]
        # The card has the Hub id of a base model, or only the last component of its path.
        is_hub_model = f"base_model: {json.dumps(base_model)}" in (directory / "README.md").read_text("utf-8")
        manifest |= {
            "base_model": base_model if is_hub_model else Path(base_model).name,
            "settings": {name: value for name, value in manifest["settings"].items() if _is_shareable(name)},
            "result": manifest["result"] | {"output": ".", "benchmark_report": None},
            "files": names,
        }
    except ValueError, KeyError, TypeError, AttributeError:
        raise PrefsmithError(f"{directory / MANIFEST_FILE} is not a valid manifest. Restore it.") from None
    paths = {path.name: path for path in sorted(directory.iterdir()) if path.is_file()}
    if missing_names := sorted(set(names) - paths.keys()):
        raise PrefsmithError(f"{directory} is incomplete: {missing_names[0]} is missing. Train it again.")
    return {name: paths[name] for name in names} | {MANIFEST_FILE: to_json(manifest, indent=2)}


def _is_shareable(setting_name: str) -> bool:
    """Return whether a setting is a number, a Boolean or a choice. Free text can hold a path or a URL."""
    field = (CurateSettings.model_fields | TrainSettings.model_fields).get(setting_name)
    type_parts: list[Any] = list(iter_type_parts(field.annotation)) if field else []
    return bool(type_parts) and type_parts[0] in (bool, int, float, Literal)


def _select_split_files(path: Path, split: str) -> dict[str, Path | bytes]:
    """Return a file, or a directory's Parquet shards, under names that `datasets` loads as `split`."""
    if path.is_dir():
        shard_paths = sorted(path.glob("part-*.parquet"))
        if not shard_paths or path.resolve().name not in ("curated", "training_set"):
            raise PrefsmithError(
                f"Cannot push {path}. Give a model from train, a workspace, its curated or training_set "
                "directory, or a file of pairs."
            )
        files = {f"data/{split}-{index:05}.parquet": shard for index, shard in enumerate(shard_paths)}
    elif not path.exists():
        raise PrefsmithError(f"{path} does not exist. Check the path.")
    elif path.name.endswith((DROPPED_FILE, DROPPED_SUFFIX)):
        raise PrefsmithError(f"{path} is a log of dropped rows. Give the file of kept pairs.")
    else:
        suffix_count = 2 if path.suffix.lower() in (".gz", ".zst") else 1
        files = {f"data/{split}{''.join(path.suffixes[-suffix_count:]).lower()}": path}
    _check_no_secrets(Reader(list(files.values()), ReadSettings()).reject_decision_rows())
    return dict(files)


def _check_no_secrets(reader: Reader) -> None:
    for table in reader.tables:
        for row_number, row in table.iter_rows():
            if not isinstance(row, dict):
                raise PrefsmithError(
                    f"{table.name}, row {row_number} is unreadable. Push the output of clean."
                )
            if "secret" in find_pii_kinds(list(iter_texts(row))):
                raise PrefsmithError(
                    f"{table.name}, row {row_number} appears to contain an API key, a token or a password, "
                    "so nothing was uploaded. Remove them with `prefsmith clean --pii redact --pii-grade 3`."
                )
