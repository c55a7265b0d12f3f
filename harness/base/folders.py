"""Temporary folders, writing a folder whole or not at all, and the room for one."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from harness.base.errors import WriteFault

# A Unix socket's path may have about 100 bytes. Our folder's name takes 30, and one of vLLM's 36.
_MAX_SOCKET_PARENT_BYTES = 32


@contextmanager
def scratch_folder(parent: Path | None = None, mode: int = 0o700) -> Iterator[Path]:
    """A temporary folder, by default in the system's. Any that a kill left there is removed."""
    parent = Path(parent or tempfile.gettempdir())
    for abandoned in parent.glob(".tokenrig-*.partial"):
        with suppress(OSError), _owning(abandoned):
            pass
    folder = parent / f".tokenrig-{secrets.token_hex(6)}.partial"
    with _owning(folder):
        folder.mkdir(mode)
        yield folder


def socket_folder() -> AbstractContextManager[Path]:
    """A temporary folder whose path is short enough for a Unix socket."""
    if len(tempfile.gettempdir().encode()) > _MAX_SOCKET_PARENT_BYTES:
        return scratch_folder(Path("/tmp"))
    return scratch_folder()


def temp_variables(folder: Path) -> dict[str, str]:
    """They send a child's temporary files to `folder`, but for those that must be found again."""
    temp = tempfile.gettempdir()
    defaults = {
        "RAY_TMPDIR": temp,
        "TORCHINDUCTOR_CACHE_DIR": f"{temp}/torchinductor_{os.getuid()}",
    }
    kept = {name: os.environ.get(name, value) for name, value in defaults.items()}
    return {"TMPDIR": str(folder), **kept}


@contextmanager
def _owning(folder: Path) -> Iterator[None]:
    """Removes the folder afterwards. Raises an OSError while another process owns it."""
    from filelock import FileLock

    lock_file = folder.with_suffix(".lock")
    with FileLock(lock_file, timeout=0):
        try:
            yield
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            lock_file.unlink(missing_ok=True)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder that becomes `path` only if the block finishes."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(path.parent, mode=0o777) as partial:
            yield partial
            _share_and_flush(partial)
            partial.rename(path)
    except shutil.Error as error:  # from copytree, which lists every file that failed
        failures = error.args[0]
        _source, _target, reason = failures[0]
        raise WriteFault(f"Cannot write {path}: {reason}.") from None
    except OSError as error:
        raise WriteFault(f"Cannot write {path}: {error.strerror or error}.") from None


def _share_and_flush(folder: Path) -> None:
    # safetensors writes for its owner alone, and a container's user is often another.
    file_mode = folder.stat().st_mode & 0o666
    for file in folder.rglob("*"):
        if file.is_file():
            file.chmod(file_mode)
            with file.open("rb") as written:
                os.fsync(written.fileno())


def free_bytes(path: Path) -> int:
    """On the disk that holds `path`, or that will."""
    path = path.absolute()
    nearest = next(folder for folder in (path, *path.parents) if folder.exists())
    return shutil.disk_usage(nearest).free


def format_bytes(count: float) -> str:
    if count >= 1e9:
        return f"{count / 1e9:,.1f} GB"
    return f"{count / 1e6:,.1f} MB"
