"""A submission's folder: the tree at the top, and every run, whole, under runs/.

The runs' own records are all the state there is, so nothing can be lost between a test's end and a note of it.
"""

import filecmp
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.base.errors import InputError
from harness.base.files import write_text
from harness.base.folders import replacing_folder
from harness.base.locks import locked
from harness.rules.layout import DIVISIONS
from harness.runs.folder import claim_folder
from harness.runs.record import RUN_FILE, read_record
from harness.submission.results import Run


@dataclass(frozen=True)
class Workspace:
    root: Path

    @property
    def runs_folder(self) -> Path:
        return self.root / "runs"

    @property
    def description_file(self) -> Path:
        """Read unless the user names another."""
        return self.runs_folder / "description.yaml"

    @property
    def _lock_file(self) -> Path:
        return self.runs_folder / ".submission"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        # runs/ alone is what a kill leaves between making it and its lock.
        others = [path for path in self.root.glob("*") if path != self.runs_folder or any(path.glob("*"))]
        if others and not self._lock_file.exists():
            raise InputError(f"{self.root} holds other files, such as {others[0].name}. Choose an empty or new --out.")
        with locked(self._lock_file, "submit"):
            for abandoned in (*self.runs_folder.glob(".staged"), *self.runs_folder.glob("..staged.*.partial")):
                shutil.rmtree(abandoned)
            yield

    def finished_runs(self) -> list[Run]:
        """Newest first. A record that cannot be read is that of a run to repeat."""
        runs = []
        for path in self.runs_folder.glob(f"*/{RUN_FILE}"):
            try:
                runs.append(Run(path.parent, read_record(path.parent)))
            except InputError:
                continue
        finished = [run for run in runs if run.record.status == "finished"]
        return sorted(finished, key=lambda run: (run.record.started_at, run.folder), reverse=True)

    def new_run_folder(self, label: str) -> Path:
        return claim_folder(self.runs_folder, label)

    def offer(self, path: Path, form: str) -> None:
        """A form that is there may have been filled in."""
        if not path.exists():
            with self.claimed():
                write_text(path, form)

    def install_tree(self, division: str, submitter: str, write: Callable[[Path], None]) -> Path | None:
        """The tree appears whole or not at all. Returns where an earlier, different one was moved."""
        staged = self.runs_folder / ".staged"
        with replacing_folder(staged) as partial:
            write(partial / division / submitter)
        earlier = [self.root / name for name in DIVISIONS if (self.root / name).exists()]
        kept = None
        if earlier != [self.root / division] or not _same_files(earlier[0], staged / division):
            if earlier:
                kept = self.new_run_folder("earlier-tree")
                for folder in earlier:
                    folder.rename(kept / folder.name)
            (staged / division).rename(self.root / division)
        shutil.rmtree(staged)
        return kept


def _same_files(ours: Path, theirs: Path) -> bool:
    our_files, their_files = (
        sorted(path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir()) for folder in (ours, theirs)
    )
    return our_files == their_files and all(filecmp.cmp(ours / name, theirs / name, False) for name in our_files)
