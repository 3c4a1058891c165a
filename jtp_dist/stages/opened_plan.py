"""A frozen plan as this machine sees it today: the workspace, the base and the images may all have moved."""

import logging
import os
import re
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jtp_dist.errors import Damaged, InputError, explained
from jtp_dist.features.cache import FeatureCache
from jtp_dist.features.store import FeatureStore
from jtp_dist.library.image_table import hex_hashes
from jtp_dist.model.base import Base
from jtp_dist.model.locate import identify, open_base
from jtp_dist.runtime import logs, phases
from jtp_dist.runtime.world import LocalRank
from jtp_dist.sources.reading import locate
from jtp_dist.storage import files
from jtp_dist.workspace.checkpoints import RESULT, LabelledImages
from jtp_dist.workspace.local import LocalSettings
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.plans import PartRecord, Plan, PlanFolder, PlanningRecord, Stage
from jtp_dist.workspace.releases import StoredRelease
from jtp_dist.workspace.report import add_phases
from jtp_dist.workspace.selections import Selection

if TYPE_CHECKING:
    import torch

    from jtp_dist.features.scorer import Scorer

log = logging.getLogger(__name__)

_SAMPLED_FILES = 1000  # Of a source, to tell whether most of it is gone.
_FEW_FILES = 10  # Losing fewer is no sign of a lost disk.


@dataclass
class PartProgress:
    """What a part has done so far."""

    extracted: list[str] = field(default_factory=list)
    unavailable: dict[str, str] = field(default_factory=dict)
    trained: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    device: str | None = None
    dtype: str | None = None
    backend: str | None = None

    def note_device(self, device: "torch.device", dtype: "torch.dtype", backend: str | None = None) -> None:
        import torch

        self.device = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        self.dtype = str(dtype).removeprefix("torch.")
        self.backend = backend


@dataclass(frozen=True)
class OpenedPlan:
    settings: LocalSettings
    folder: PlanFolder
    plan: Plan

    @classmethod
    def open(cls, settings: LocalSettings, plan_id: str, part: int | None = None) -> "OpenedPlan":
        """With `part`, only that part's share of the plan is read."""
        workspace = settings.workspace
        if not workspace.marker.exists():
            raise InputError(
                f"{socket.gethostname()} cannot see the workspace {workspace.root}. "
                "Plan first, on a disk that every node mounts."
            )
        folder = PlanFolder(workspace.plan(plan_id))
        if not re.fullmatch(r"\w+", plan_id) or not folder.plan.exists():
            known = ", ".join(other.id for other in PlanFolder.all(workspace.root)[-3:])
            raise InputError(f'--plan: {workspace.root} has no plan "{plan_id}". Its newest: {known or "none"}.')
        if not workspace.cache.is_relative_to(workspace.root) and not files.names_in(workspace.cache):
            raise InputError(
                f"{socket.gethostname()} cannot see the cache {workspace.cache}. "
                "Put it on a disk that every node mounts, or plan again if it was deleted."
            )
        path = folder.share(part) if part is not None and folder.share(part).exists() else folder.plan
        with _frozen_files():
            return cls(settings, folder, Plan.read(path))

    @property
    def workspace(self) -> Workspace:
        return self.settings.workspace

    @cached_property
    def planning(self) -> PlanningRecord:
        with _frozen_files():
            return PlanningRecord.read(self.folder.planning)

    @cached_property
    def selection(self) -> Selection:
        with _frozen_files():
            return Selection.read(self.workspace.selection(self.plan.selection))

    @property
    def base(self) -> Base:
        """The planned base. It is checked on every use, since its file may be replaced during a long run."""
        base = open_base(self.settings.model, self.workspace.root, self.plan.base)
        if identify(base, self.workspace.hashes).key != self.plan.base.key:
            raise InputError(f"the base {base.path} is not the one of plan {self.folder.id}. Plan again.")
        return base

    @cached_property
    def roots(self) -> list[Path]:
        """Each source's planned folder, or the manifest's if that is gone."""
        roots = [source.root for source in self.plan.sources]
        for number, (planned, (kind, today)) in enumerate(zip(self.plan.sources, self.settings.sources, strict=False)):
            if kind == planned.kind and not _has_files(planned.root):
                roots[number] = today
        return roots

    @cached_property
    def paths(self) -> Mapping[str, str]:
        """Each image's file, by hash."""
        return _ImagePaths(self.selection, self.roots)

    @cached_property
    def release(self) -> StoredRelease | None:
        """The release that was current when this was first asked."""
        return StoredRelease.current(self.workspace)

    def result(self, tag: str) -> Path:
        """Where training leaves the tag's new head."""
        return self.workspace.run(tag, self.plan.tags[tag].inputs.key) / RESULT

    def splits_of(self, tag: str) -> list[LabelledImages]:
        """The tag's training, validation and test images, each with its positives first."""
        splits = []
        for positives, negatives in self.selection.splits_of(tag):
            labels = np.repeat(np.array([1, 0], np.uint8), [len(positives), len(negatives)])
            splits.append(LabelledImages(self.hashes(np.concatenate([positives, negatives])), labels))
        return splits

    def marked(self, tag: str, mark: str) -> frozenset[str]:
        """The tag's images that are one of `selections.MARKS`."""
        return frozenset(self.hashes(self.selection.marked(tag, mark)))

    def images_of(self, tags: Sequence[str], lacking_in: FeatureStore | None = None) -> list[str]:
        """These tags' distinct images, or only those that a store lacks."""
        used = np.zeros(len(self.selection.used), bool)
        for tag in tags:
            for pair in self.selection.splits_of(tag):
                used[np.concatenate(pair)] = True
        numbers = np.flatnonzero(used)
        if lacking_in is not None:
            numbers = numbers[~lacking_in.has(self.selection.used.hashes[numbers])]
        return self.hashes(numbers)

    def hashes(self, numbers: np.ndarray) -> list[str]:
        return hex_hashes(self.selection.used.hashes.take(numbers, 0))

    def cache(self, local: LocalRank, done: PartProgress) -> FeatureCache:
        """The plan's feature cache. What it extracts, or finds unavailable, is recorded in `done`."""
        return FeatureCache(
            store=self.store(),
            workspace=self.workspace,
            settings=self.settings.cache,
            open_base=lambda: self.base,
            max_seqlen=self.plan.max_seqlen,
            local=local,
            paths=lambda: self.paths,
            check_sources=self.check_sources,
            extracted=done.extracted,
            unavailable=done.unavailable,
        )

    def scorer(self, local: LocalRank) -> "Scorer":
        """This imports torch."""
        from jtp_dist.features.scorer import Scorer

        return Scorer(self.base, self.plan.max_seqlen, local, self.settings.train)

    def store(self) -> FeatureStore:
        return FeatureStore(self.workspace.features(self.plan.feature_key), self.plan.replaced_shards, self.plan.bits)

    def check_sources(self) -> None:
        """Raise if a source is missing or has lost most of its files, which must not pass for a smaller library."""
        for number, root in enumerate(self.roots):
            if not _has_files(root):
                raise InputError(f"the source {root} is missing or empty. Mount its disk, and run this again.")
            used = self.selection.used
            # Images are in the order of their hashes, so the first are a fair sample.
            sample = np.flatnonzero(used.sources == number)[:_SAMPLED_FILES]
            gone = sum(not _exists(root / used.path(image), self.workspace) for image in sample.tolist())
            if gone >= _FEW_FILES and 2 * gone > len(sample):
                raise InputError(
                    f"the source {root} has lost over half of its images since the plan. "
                    "Check its disk and run this again, or plan again with --allow-shrink if that is meant."
                )

    @contextmanager
    def part(self, stage: Stage, part: int) -> Iterator[PartProgress]:
        """Hold the part's lock, and record what it did, however it ends."""
        if not 0 <= part < self.plan.parts:
            raise InputError(f"--part {part}: plan {self.folder.id} has the parts 0 to {self.plan.parts - 1}")
        path, done = self.folder.record_path(stage, part), PartProgress()
        with files.locked(self.folder.lock(stage, part), f"{stage} part {part}"), logs.collected() as warnings:
            before, began = self.folder.record(stage, part), time.monotonic()
            phases.take()  # What this process did earlier is not this part's.

            def record(finished: bool, error: str | None) -> None:
                PartRecord(
                    done=finished,
                    error=error,
                    seconds=round(before.seconds + time.monotonic() - began, 3),
                    extracted=sorted({*before.extracted, *done.extracted}),
                    unavailable=done.unavailable,
                    trained=done.trained,
                    failures=done.failures,
                    warnings=list(dict.fromkeys(before.warnings + warnings)),
                    phases=add_phases(before.phases, phases.take()),
                    device=done.device or before.device,
                    dtype=done.dtype or before.dtype,
                    backend=done.backend or before.backend,
                ).write(path)

            record(False, "it was killed")
            try:
                yield done
            except Exception as error:
                with suppress(OSError):  # The disk may be full, and `error` says so.
                    record(False, str(explained(error)))
                raise
            record(True, None)


class _ImagePaths(Mapping[str, str]):
    """Each image's file by hash, looked up when it is asked for."""

    def __init__(self, selection: Selection, roots: Sequence[Path]) -> None:
        self._tables = selection.used, selection.published
        self._roots = [str(root) for root in roots]

    def __getitem__(self, image: str) -> str:
        for table in self._tables:
            if (number := table.number(image)) is not None:
                return os.path.join(self._roots[table.sources[number]], table.path(number))
        raise KeyError(image)

    def __iter__(self) -> Iterator[str]:
        return (image for table in self._tables for image in hex_hashes(table.hashes))

    def __len__(self) -> int:
        return sum(map(len, self._tables))


def _exists(image: Path, workspace: Workspace) -> bool:
    try:
        locate(image, workspace.hashes)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def _has_files(folder: Path) -> bool:
    def look() -> bool:
        with os.scandir(folder) as entries:
            return any(entries)

    try:
        return files.retried(look, folder)
    except (FileNotFoundError, NotADirectoryError):
        return False


@contextmanager
def _frozen_files() -> Iterator[None]:
    try:
        yield
    except (Damaged, FileNotFoundError) as error:
        raise InputError(f"the plan cannot be read: {error}. Plan again.") from None
