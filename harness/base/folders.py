"""Writing a folder whole or not at all, and the room for one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.base.errors import WriteFault


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder that becomes `path` only if the block finishes."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.mkdir(parents=True)
        yield partial
        for file in partial.rglob("*"):
            if file.is_file():
                # safetensors writes for its owner alone, and a container's user is often another.
                file.chmod(partial.stat().st_mode & 0o666)
                with file.open("rb") as written:
                    os.fsync(written.fileno())
        partial.rename(path)
    except shutil.Error as error:  # from copytree, which lists every file that failed
        raise WriteFault(f"Cannot write {path}: {error.args[0][0][-1]}.") from None
    except OSError as error:
        raise WriteFault(f"Cannot write {path}: {error.strerror or error}.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def free_bytes(path: Path) -> int:
    """On the disk that holds `path`, or that will."""
    path = path.absolute()
    return shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free


def format_bytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
