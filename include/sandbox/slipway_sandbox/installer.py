"""Installs the servers from conda-forge, once for all sandboxes of a user."""

import asyncio
import hashlib
import logging
import os
import platform
from pathlib import Path

from filelock import FileLock

from slipway_sandbox.home import SandboxError

log = logging.getLogger(__name__)

# Postgres is held to one major version, since it does not open another's data.
_SPECS = [
    "postgresql 18.*",
    "minio-server",
    "etcd",
    "kubernetes-server 1.34.*",
    "kubernetes-client 1.34.*",
    "kubernetes-helm 4.*",
    "redis-server",
]
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "slipway"


def _prefix_for(specs: list[str]) -> Path:
    return _CACHE / f"servers-{hashlib.sha256(repr(specs).encode()).hexdigest()[:8]}"


PREFIX = _prefix_for(_SPECS)


class NoBuildsError(SandboxError):
    def __init__(self) -> None:
        super().__init__(
            f"conda-forge has no builds of the sandbox's servers for {platform.system()} on {platform.machine()}.",
            "Use `slipway try`, which needs none of them.",
        )


def program(name: str) -> str:
    return str(PREFIX / "bin" / name)


def install_servers() -> None:
    install(_SPECS, "Postgres, MinIO, etcd, Kubernetes, Helm and Redis")


def install(specs: list[str], names: str) -> Path:
    """Returns the folder that holds their programs."""
    prefix = _prefix_for(specs)
    _CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(_CACHE / "install.lock"):
        if not (done := prefix / ".installed").exists():
            log.info("Installing %s from conda-forge", names)
            asyncio.run(_install(specs, prefix))
            done.touch()
    return prefix / "bin"


def install_if_built() -> bool:
    """False only where the platform has no builds. Any other failure is left for `install_servers` to raise."""
    try:
        install_servers()
    except SandboxError as error:
        log.warning("%s", error.message)
        return not isinstance(error, NoBuildsError)
    return True


async def _install(specs: list[str], prefix: Path) -> None:
    import rattler
    from rattler.exceptions import SolverError

    try:
        records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, prefix, show_progress=False)
    except SolverError as error:
        # On the platform that is known to have them, this is a fault and no reason to do without.
        if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
            raise NoBuildsError from error
        raise SandboxError(f"Could not resolve the servers: {error}", "Check your conda-forge mirror.") from error
    except Exception as error:  # rattler's errors share no base class.
        raise SandboxError(f"Could not install the servers: {error}", "Check the network, and try again.") from error
