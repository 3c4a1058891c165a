"""A base on the Hugging Face Hub, and its copies in the local cache."""

import errno
import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Self

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name

from jtp_dist.errors import InputError

_ANSWER_SECONDS = 10
_DISK_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.ENOTDIR}


@dataclass(frozen=True)
class HubFile:
    repo_type: str
    repo: str
    revision: str | None
    name: str

    @classmethod
    def parse(cls, address: str) -> Self:
        try:
            uri = hub.parse_hf_uri(address)
        except errors.HfUriError as error:
            raise InputError(f"model: {_reason(error)}. Write hf://OWNER/REPOSITORY@COMMIT/FILE.") from None
        if uri.type == "bucket" or not uri.path_in_repo:
            raise InputError(
                f"model: {address} names no file of a repository. Write hf://OWNER/REPOSITORY@COMMIT/FILE."
            )
        return cls(uri.type, uri.id, uri.revision, uri.path_in_repo)

    def __str__(self) -> str:
        address = hub.HfUri(self.repo_type, self.repo, self.revision, self.name).to_uri()  # type: ignore[arg-type]
        return address.replace("hf://models/", "hf://", 1)

    @property
    def is_pinned(self) -> bool:
        """Whether the revision is a whole commit hash. A branch or a tag can move."""
        return bool(re.fullmatch(r"[0-9a-f]{40}", self.revision or ""))

    def at(self, revision: str | None) -> Self:
        return replace(self, revision=revision)

    def commit_of(self, cached: Path) -> str:
        """The cache keeps a file at snapshots/<commit>/<name>."""
        return cached.parents[len(PurePosixPath(self.name).parts) - 1].name

    def cached_copies(self) -> list[Path]:
        """The file at every cached commit, the last downloaded first."""
        folder = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=self.repo, repo_type=self.repo_type))
        copies = [snapshot / self.name for snapshot in folder.glob("snapshots/*")]
        return sorted(filter(Path.is_file, copies), key=lambda path: -path.lstat().st_mtime_ns)

    def cached(self) -> Path | None:
        """The file at this revision, as last seen. If `main` has lost the file since, the last copy that it had."""
        found = hub.try_to_load_from_cache(self.repo, self.name, revision=self.revision, repo_type=self.repo_type)
        if isinstance(found, str):
            return Path(found)
        return next(iter(self.cached_copies()), None) if self.revision in (None, constants.DEFAULT_REVISION) else None

    def latest(self) -> tuple[str, str]:
        """Ask the Hub for the revision's commit, and the hash of the file there."""
        url = hub.hf_hub_url(self.repo, self.name, repo_type=self.repo_type, revision=self.revision)
        try:
            found = hub.get_hf_file_metadata(url, timeout=_ANSWER_SECONDS)
        except Exception as error:  # The Hub's client raises its own errors, its HTTP library's and the system's.
            raise InputError(self._explained(error)) from None
        if not (found.commit_hash and found.etag):
            raise InputError(f"{url} does not answer as the Hub does")
        return found.commit_hash, found.etag

    def metadata(self) -> dict[str, str]:
        """Read the metadata in the safetensors header, without downloading the weights."""
        try:
            return hub.parse_safetensors_file_metadata(
                self.repo, self.name, repo_type=self.repo_type, revision=self.revision
            ).metadata
        except Exception as error:
            raise InputError(self._explained(error)) from None

    def download(self) -> Path:
        """A cached file of a pinned revision takes no request."""
        try:
            return Path(hub.hf_hub_download(self.repo, self.name, repo_type=self.repo_type, revision=self.revision))
        except Exception as error:
            raise InputError(
                f"model: cannot download {self}: {self._explained(error)}. The path of a copy will do as well."
            ) from None

    def _explained(self, error: BaseException) -> str:
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__  # The library's own message blames the connection, whatever went wrong.
        log_in = "log in with `hf auth login` or set HF_TOKEN"
        if isinstance(error, errors.GatedRepoError):
            return f"{self.repo} is gated: accept its terms on its page, and {log_in}"
        if isinstance(error, errors.RepositoryNotFoundError):
            return f"{self.repo} does not exist, or is private: then {log_in}"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self.repo} has no revision {self.revision}"
        if isinstance(error, errors.RemoteEntryNotFoundError):
            return f"{self.repo} has no file {self.name} at {self.revision or constants.DEFAULT_REVISION}"
        if isinstance(error, errors.OfflineModeIsEnabled):
            return "HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set, which forbids asking the Hub"
        if isinstance(error, errors.HfHubHTTPError):
            status = error.response.status_code
            advice = {
                401: f"The token is not valid: {log_in}",
                403: "Check the token's permissions, and any proxy",
                429: f"Wait a few minutes. For a higher limit, {log_in}",
            }.get(status, "Try again later" if status >= 500 else "Check HF_ENDPOINT, and any proxy")
            said = error.server_message or error.response.reason_phrase
            return f"{constants.ENDPOINT} answers {status} ({said}). {advice}"
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            return f"{constants.HF_HUB_CACHE} cannot take it ({error.strerror}). Set HF_HUB_CACHE to another folder"
        return f"asking {constants.ENDPOINT} failed ({_reason(error)})"


def _reason(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(". ") or type(error).__name__
