"""A repository on the Hugging Face Hub, which must be private unless the user allows a public one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from prefsmith.core.errors import PrefsmithError

RepositoryType = Literal["model", "dataset"]

# Files of an earlier upload that would be loaded together with the new ones, or instead of them.
_REPLACED_PATTERNS = {
    "model": ("model*.safetensors", "model.safetensors.index.json", "chat_template.jinja", "trained_pairs.*"),
    "dataset": ("data/train[-.]*", "data/test[-.]*"),
}


class HubRepository:
    """Creates the repository `name` if it does not exist, and checks that the user's token can write to it.

    Raises:
        PrefsmithError: The Hub refuses or is unreachable, or the repository is public and `is_public_allowed`
            is false.
    """

    def __init__(self, name: str, repository_type: RepositoryType, is_public_allowed: bool) -> None:
        self._api = HfApi()
        self._type = repository_type
        advice = "Give OWNER/NAME, and set HF_TOKEN to a token with write access or run `hf auth login`"
        with _translate_errors(name, advice):
            user_name = self._api.whoami()["name"]
            self.name = name if "/" in name else f"{user_name}/{name}"
            self.url = str(
                self._api.create_repo(
                    self.name, repo_type=repository_type, private=not is_public_allowed, exist_ok=True
                )
            )
            self._api.auth_check(self.name, repo_type=repository_type, write=True)
            info: Any = self._api.repo_info(self.name, repo_type=repository_type)
        self.is_private = bool(info.private)
        self._existing_names = [file.rfilename for file in info.siblings or ()]
        if not self.is_private and not is_public_allowed:
            raise PrefsmithError(
                f"{self.url} is public, so nothing was uploaded. Name another repository, or give --public."
            )

    def upload_files(self, files: Mapping[str, Path | bytes], advice: str) -> None:
        """Upload `files`, whose keys are paths in the repository, in one commit. Errors end with `advice`."""
        stale_names = [
            name
            for name in self._existing_names
            if name not in files and any(fnmatch(name, pattern) for pattern in _REPLACED_PATTERNS[self._type])
        ]
        with _translate_errors(self.name, advice):
            additions = [CommitOperationAdd(name, content) for name, content in files.items()]
            self._api.create_commit(
                self.name,
                [*additions, *map(CommitOperationDelete, stale_names)],
                commit_message="Upload with prefsmith",
                repo_type=self._type,
            )


@contextmanager
def _translate_errors(name: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The Hub client, its HTTP library and Xet raise different types.
        cause = " ".join(str(error).split())[:400].rstrip(".")
        raise PrefsmithError(f"Cannot upload to {name}: {cause}. {advice}.") from error
