"""Decides which of a manifest's mounts the host serves, and which are refused.

The framework accepts only its own mount strategies, so an S3Mount names an in-container strategy, which is never run.
Any other mount is left to the guest, and must not contain credentials. It needs its helper programs and egress there,
and is tested only with stand-ins. An S3Mount's region is not used.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import NoReturn

from agents.sandbox import Manifest
from agents.sandbox._mount_security import (
    _mark_mount_error_data_safe,
    _mount_has_or_may_hide_configured_authority,
)
from agents.sandbox.entries import BaseEntry, Dir, Mount, MountpointMountPattern, S3Mount
from agents.sandbox.errors import MountConfigError

from .. import models


def host_mounts(manifest: Manifest, profiles: Mapping[str, str]) -> list[models.Mount]:
    """Returns the bucket mounts of a sandbox, outermost first, or raises MountConfigError."""
    mounts = []
    for mount, path in reversed(manifest.mount_targets()):
        if mount.mount_strategy.type != "in_container":
            _refuse(path, "snapd needs mount_strategy=InContainerMountStrategy(...)")
        if _mount_has_or_may_hide_configured_authority(mount):
            _refuse(
                path,
                "it has or needs credentials, and snapd puts none into a guest or a request. "
                "Use an S3Mount without keys, which the daemon serves with its own, or with "
                "those of the profile that the option mount_profiles names for the bucket",
            )
        if isinstance(mount, S3Mount):
            if PurePosixPath(path) == PurePosixPath(manifest.root):
                _refuse(path, "for a bucket at the root, use the option workspace='s3://...'")
            mounts.append(_bucket_mount(mount, path, profiles.get(mount.bucket)))
    return mounts


def _bucket_mount(mount: S3Mount, path: Path, profile: str | None) -> models.Mount:
    prefix, endpoint = mount.prefix, mount.endpoint_url
    pattern = getattr(mount.mount_strategy, "pattern", None)
    if isinstance(pattern, MountpointMountPattern):
        prefix = prefix or pattern.options.prefix
        endpoint = endpoint or pattern.options.endpoint_url
    if endpoint and not profile:
        _refuse(
            path,
            "the daemon's own keys go to no other endpoint. Leave out endpoint_url, or name a "
            "profile for the bucket in the option mount_profiles",
        )
    source = f"s3://{mount.bucket}/{(prefix or '').strip('/')}"
    return models.Mount(source, path.as_posix(), mount.read_only, endpoint or "", profile or "")


def _refuse(path: Path, why: str) -> NoReturn:
    error = MountConfigError(message=f"the mount at {path.as_posix()} is refused: {why}")
    _mark_mount_error_data_safe(error)  # otherwise the framework replaces the message
    raise error


def guest_manifest(manifest: Manifest) -> Manifest:
    """Returns the manifest without the mounts that the host serves."""
    return manifest.model_copy(update={"entries": _without_buckets(manifest.entries)})


def _without_buckets(entries: Mapping[str | Path, BaseEntry]) -> dict[str | Path, BaseEntry]:
    return {
        name: entry.model_copy(update={"children": _without_buckets(entry.children)})
        if isinstance(entry, Dir)
        else entry
        for name, entry in entries.items()
        if not isinstance(entry, S3Mount)
    }


def guest_mounts(manifest: Manifest) -> list[tuple[Mount, Path]]:
    """Returns the mounts that a program in the guest serves, outermost first."""
    return guest_manifest(manifest).mount_targets()[::-1]
