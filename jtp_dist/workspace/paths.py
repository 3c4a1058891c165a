"""Where everything lies in a workspace. docs/formats.md describes each file."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from jtp_dist.errors import InputError
from jtp_dist.manifest.settings import Manifest
from jtp_dist.model.locate import HASHES
from jtp_dist.storage import files
from jtp_dist.storage.documents import Document, digest
from jtp_dist.workspace.keys import slug


class WorkspaceMarker(Document):
    """workspace.json. It keeps a source's walk out of the workspace, and numbers the plans and rollbacks."""

    sequence: int = 0


class CacheUser(Document):
    """A file in the cache that names one workspace which uses it, so that `prune` keeps that workspace's features."""

    workspace: str  # Relative to the cache, if the cache is inside it.


@dataclass(frozen=True)
class Workspace:
    root: Path
    cache: Path

    @classmethod
    def of(cls, manifest: Manifest) -> "Workspace":
        return cls(manifest.workspace, manifest.cache.path or manifest.workspace / "cache")

    @property
    def marker(self) -> Path:
        return self.root / "workspace.json"

    @property
    def current(self) -> Path:
        return self.root / "current"

    @property
    def run_lock(self) -> Path:
        return self.root / "locks" / "run.lock"

    @property
    def hashes(self) -> Path:
        return self.root / HASHES

    @property
    def demo(self) -> Path:
        return self.root / "demo"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def rollback(self) -> Path:
        return self.root / "rollback.json"

    @property
    def styles(self) -> Path:
        return self.root / "styles.json"

    @property
    def written(self) -> Path:
        """The folder of the copies of the libraries' records, which say what `predict` wrote into their captions."""
        return self.root / "written"

    @property
    def review(self) -> Path:
        """The folder of the review page's state."""
        return self.root / "review"

    @property
    def examples(self) -> Path:
        """The folder of the examples that `review` was given and no source has. It is one more source."""
        return self.root / "examples"

    @property
    def scans(self) -> Path:
        return self.root / "scans"

    @property
    def scan_record(self) -> Path:
        return self.scans / "images.json"

    @property
    def cache_users(self) -> tuple[Path, Path]:
        """Two folders with the same files, since the loss of an only copy would hide a workspace from `prune`."""
        return self.cache / "workspaces", self.cache / "workspaces-copy"

    def features(self, feature_key: str) -> Path:
        return self.cache / feature_key

    def review_vectors(self, feature_key: str, pool: str) -> Path:
        return self.review / "vectors" / digest(feature_key, pool)

    def review_scores(self, tag: str) -> Path:
        return self.review / "scores" / f"{slug(tag)}.safetensors"

    def plan(self, plan_id: str) -> Path:
        return self.root / "plans" / plan_id

    def queue_record(self, plan_id: str) -> Path:
        return self.plan(plan_id) / "queued.json"

    def selection(self, selection_id: str) -> Path:
        as_json = self.root / "selections" / f"{selection_id}.json"  # Format 1.
        return as_json if as_json.exists() else as_json.with_suffix(".safetensors")

    def run(self, tag: str, key: str) -> Path:
        return self.root / "runs" / slug(tag) / key

    def release(self, number: int) -> Path:
        return self.root / "releases" / f"{number:06d}"

    def thumbnail(self, image: str) -> Path:
        return self.root / "thumbnails" / f"{image}.webp"

    def releases(self) -> list[int]:
        return sorted(int(name) for name in files.names_in(self.root / "releases") if name.isdecimal())

    def create(self) -> None:
        """Make the folders, and check that their disks can do what the last stage needs."""
        try:
            for folder in (self.root, self.cache):
                folder.mkdir(parents=True, exist_ok=True)
                if not os.access(folder, os.W_OK):
                    raise PermissionError(13, "Permission denied", folder)
        except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
            raise InputError(f"cannot write to {error.filename}: {error.strerror}. Set another workspace.") from None
        files.check_locks(self.root)
        files.check_locks(self.cache)
        files.check_links(self.root)
        if not WorkspaceMarker.read_if_intact(self.marker):
            with self.locked():
                if not WorkspaceMarker.read_if_intact(self.marker):
                    WorkspaceMarker().write(self.marker)

    def locked(self) -> AbstractContextManager[None]:
        """Held briefly by whoever freezes a plan, publishes or prunes."""
        return files.locked(self.root / "locks" / "publish.lock", "the workspace")

    def cache_locked(self) -> AbstractContextManager[None]:
        """Held by a plan from its look at the cache until it is stored, and by prune. Taken after `locked`."""
        return files.locked(self.cache / "workspaces" / "cache.lock", "the cache")

    def register_with_cache(self) -> None:
        root, cache = self.root.resolve(), self.cache.resolve()
        user = CacheUser(workspace=os.path.relpath(root, cache) if cache.is_relative_to(root) else str(self.root))
        for folder in self.cache_users:
            path = folder / f"{digest(user.workspace)}.json"
            if CacheUser.read_if_intact(path) != user:
                user.write(path)

    def next_sequence(self, at_least: int) -> int:
        """Take the next number, under `locked`. `at_least` is the current release's, in case the marker was lost."""
        marker = WorkspaceMarker.read_if_intact(self.marker) or WorkspaceMarker()
        sequence = max(marker.sequence, at_least) + 1
        WorkspaceMarker(sequence=sequence).write(self.marker)
        return sequence
