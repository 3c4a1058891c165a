"""The JSON documents that a workspace stores. Each carries a format number and a checksum.

Some hold sections of the manifest, so the base class of those is here too.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, ClassVar, Self

import xxhash
from pydantic import BaseModel, ConfigDict, ValidationError

from jtp_dist.errors import Damaged, InputError
from jtp_dist.storage import files


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", populate_by_name=True)


class Settings(BaseModel):
    """An immutable section of a manifest, in which an unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def canonical(value: Any) -> bytes:
    """JSON with sorted keys. The standard library escapes file names that are not UTF-8; pydantic refuses them."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), default=os.fspath).encode()


def digest(*values: Any) -> str:
    return hashlib.sha256(canonical(values)).hexdigest()[:16]


def refuse_newer(found: int, known: int, path: Path) -> None:
    if found > known:
        raise InputError(
            f"{path} has format {found}, and this jtp_dist reads up to {known}. "
            "A newer version wrote it: upgrade jtp_dist. The file was left alone."
        )


def newer_field(where: object, error: ValidationError) -> InputError:
    """The error for an intact file with a field or a value that this version does not know."""
    fault = error.errors()[0]
    return InputError(
        f"{where} holds {'.'.join(map(str, fault['loc']))}, which this jtp_dist cannot read ({fault['msg']}). "
        "A newer version wrote it: upgrade jtp_dist. The file was left alone."
    )


class Document(FrozenModel):
    FORMAT: ClassVar[int] = 1

    def dumps(self) -> bytes:
        document = {"format": self.FORMAT, **self.model_dump(by_alias=True)}
        body = json.dumps(document, separators=(",", ":"), default=os.fspath).encode()
        return body[:-1] + _checksum_field(body[:-1])

    @classmethod
    def loads(cls, content: bytes, path: Path) -> Self:
        try:
            document = json.loads(content)
            refuse_newer(document.pop("format"), cls.FORMAT, path)
            body = content[: -len(_checksum_field(b""))]
            if content != body + _checksum_field(body):
                raise ValueError
        except (ValueError, KeyError, TypeError, AttributeError):
            raise Damaged(f"{path} is damaged") from None
        del document["checksum"]
        try:
            return cls.model_validate(document)
        except ValidationError as error:  # The checksum holds, so the file is as its writer meant it.
            raise newer_field(path, error) from None

    def write(self, path: Path) -> None:
        files.write_bytes(path, self.dumps())

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.loads(files.read_bytes(path), path)

    @classmethod
    def read_if_intact(cls, path: Path) -> Self | None:
        return files.if_intact(cls.read, path)


def _checksum_field(body: bytes) -> bytes:
    return b',"checksum":"%s"}\n' % xxhash.xxh3_64_hexdigest(body).encode()
