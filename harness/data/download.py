"""Download a gzipped file, resuming what an earlier attempt left, and verify what it unpacks to."""

import gzip
import hashlib
import http.client
import time
import urllib.error
import urllib.request
import zlib
from collections.abc import Callable
from pathlib import Path

import harness
from harness.base.errors import Fault, InputError, first_line
from harness.data.tables import MAX_DATASET_BYTES

# In a row, without a new byte.
_ATTEMPTS = 4
_TIMEOUT_S = 60
_BACKOFF_S = 0.5
_CHUNK_BYTES = 1 << 16
_MAX_BYTES = 256 << 20

# Told the bytes so far.
OnProgress = Callable[[int], None]


def download(url: str, path: Path, unpacked_sha256: str, on_progress: OnProgress) -> None:
    """`path` appears only once it is verified, so a pickle is never opened on a server's word."""
    if not url.lower().startswith(("http://", "https://")):
        raise InputError(f"{url} is not an http or https address. For a file on this machine, use --dataset FILE.")
    if path.exists() and _unpacked_sha256(path) == unpacked_sha256:
        return
    partial = path.with_name(f"{path.name}.partial")
    # If a resumed download is wrong, the older part may be to blame.
    for _ in range(2 if partial.exists() else 1):
        _fetch(url, partial, on_progress)
        found = _unpacked_sha256(partial)
        if found == unpacked_sha256:
            partial.replace(path)
            return
        partial.unlink()
    what = f"unpacks to SHA-256 {found}, not {unpacked_sha256}" if found else "is not a whole gzip file"
    raise Fault(f"What {url} sent {what}, so it was discarded. Check --url, or a proxy that may have answered instead.")


def _fetch(url: str, partial: Path, on_progress: OnProgress) -> None:
    failures = most_bytes = 0
    while True:
        try:
            _append(url, partial, on_progress)
            return
        except urllib.error.HTTPError as error:
            if error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and partial.exists():
                return  # it is all here
            cause = f"HTTP {error.code} {error.reason}"
            if error.code < 500 and error.code != http.HTTPStatus.TOO_MANY_REQUESTS:
                failures = _ATTEMPTS
        except (ValueError, http.client.InvalidURL) as error:
            raise InputError(f"{url} is not a usable address: {first_line(error)}.") from None
        except (OSError, http.client.HTTPException) as error:
            cause = first_line(error)
        size = _size(partial)
        failures = 0 if size > most_bytes and failures < _ATTEMPTS else failures + 1
        most_bytes = max(most_bytes, size)
        if failures >= _ATTEMPTS:
            kept = f" The {size:,} bytes so far are kept, and the next try resumes." if size else ""
            raise Fault(f"Cannot download {url}: {cause}.{kept} With a copy at hand, use --dataset FILE.")
        time.sleep(_BACKOFF_S * failures)


def _append(url: str, partial: Path, on_progress: OnProgress) -> None:
    start = _size(partial)
    headers = {"User-Agent": f"tokenrig/{harness.__version__}", **({"Range": f"bytes={start}-"} if start else {})}
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=_TIMEOUT_S) as response:
        # A server may ignore the range and send it all.
        size = start if response.headers.get("Content-Range", "").startswith(f"bytes {start}-") else 0
        while chunk := response.read1(_CHUNK_BYTES):
            if size + len(chunk) > _MAX_BYTES:
                partial.unlink(missing_ok=True)
                raise Fault(f"{url} sends over {_MAX_BYTES >> 20} MiB, far more than the dataset. Check --url.")
            try:
                with partial.open("ab" if size else "wb") as file:
                    file.write(chunk)
            except OSError as error:
                raise Fault(f"Cannot write {partial}: {error.strerror}. The next try resumes.") from None
            size += len(chunk)
            on_progress(size)
        if response.length or not size:
            raise ConnectionError("the connection closed early")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _unpacked_sha256(path: Path) -> str | None:
    digest = hashlib.sha256()
    try:
        with gzip.open(path) as file:
            while file.tell() <= MAX_DATASET_BYTES and (chunk := file.read(1 << 24)):
                digest.update(chunk)
    except (EOFError, OSError, zlib.error):
        return None
    return digest.hexdigest()
