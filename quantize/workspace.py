"""A hidden folder beside the output, where one process builds it. Finished stages survive a kill."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.base.errors import Fault, InputError
from harness.base.files import write_text
from harness.base.locks import locked


@dataclass(frozen=True)
class Workspace:
    """Each stage's result gets its name only once it is whole."""

    folder: Path

    @classmethod
    def beside(cls, out: Path) -> "Workspace":
        return cls(out.with_name(f".{out.name}.partial"))

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint"

    @property
    def source_predictions(self) -> Path:
        return self.folder / "source.json"

    @property
    def quantized_predictions(self) -> Path:
        return self.folder / "quantized.json"

    @property
    def status(self) -> Path:
        return self.folder / "status.json"

    @property
    def log(self) -> Path:
        return self.folder / "quantize.log"

    def holds_export_of(self, identity: str) -> bool:
        return self.checkpoint.exists() and self._identity() == identity

    @contextmanager
    def claimed(self, identity: str) -> Iterator[None]:
        """Keeps what an earlier attempt with the same identity finished, and clears what any other left."""
        with locked(self.folder / "lock", "quantize"):
            self._remove("*.partial" if self._identity() == identity else "*")
            self.status.unlink(missing_ok=True)
            write_text(self.folder / "identity", identity)
            try:
                yield
            except (KeyboardInterrupt, InputError):
                if not self.checkpoint.exists():  # nothing to resume from, and no fault to look up in the log
                    shutil.rmtree(self.folder, ignore_errors=True)
                raise
            finally:
                self._remove("*.partial")  # half an export may be tens of gigabytes

    def publish(self, out: Path) -> None:
        try:
            shutil.copyfile(self.log, self.checkpoint / self.log.name)
            self.checkpoint.rename(out)
        except OSError as error:
            raise Fault(f"Cannot move {self.checkpoint} to {out}: {error.strerror}. Mend that and run again.") from None
        shutil.rmtree(self.folder, ignore_errors=True)

    def _identity(self) -> str | None:
        try:
            return (self.folder / "identity").read_text()
        except (OSError, ValueError):
            return None

    def _remove(self, pattern: str) -> None:
        for path in [*self.folder.glob(pattern), *self.checkpoint.glob(f"*/{pattern}")]:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif path.name != "lock":
                path.unlink(missing_ok=True)
