"""Which tests the paths given to `report`, `list` and `compare` stand for."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from harness.base.errors import InputError, first_line
from harness.base.findings import Finding
from harness.config.asked_limits import AskedLimits
from harness.logs.detail_log import DETAIL_LOG
from harness.records.folder import RESULTS
from harness.records.record import RUN_FILE
from harness.records.rejudging import rejudged
from harness.records.repeats import REPEATS_FILE, Repeats, read_repeats
from harness.rules.layout import DIVISIONS, PERFORMANCE_RUN, is_submitter_folder
from harness.tuning.search_record import SEARCH_FILE, SearchRecord, read_search
from harness.tuning.study import STUDY_FILE, read_study
from harness.tuning.sweep_record import SWEEP_FILE, SweepRecord, read_sweep

_MAX_FOLDERS = 200_000
# A folder with one of these holds tests of its own, which are not listed apart.
_SERIES_FILES = (SEARCH_FILE, STUDY_FILE, SWEEP_FILE, REPEATS_FILE)
_MARKS = (RUN_FILE, DETAIL_LOG, *_SERIES_FILES)
# In the folder where `submit` keeps its runs.
_SUBMISSION_MARK = ".submission"
_BESIDE_PERFORMANCE = re.compile(r"accuracy|TEST\d\d")

Read = TypeVar("Read")


@dataclass(frozen=True)
class Source:
    folder: Path
    search: SearchRecord | None = None
    sweep: SweepRecord | None = None
    repeats: Repeats | None = None

    def judged_by(self, asked: AskedLimits) -> "Source":
        """Other limits may make another of a repeated test's runs the typical one."""
        if self.repeats is None:
            return self
        records = {
            folder: rejudged(record, folder, asked)
            for folder, record in self.repeats.records.items()
        }
        repeats = Repeats(self.repeats.planned, records)
        return Source(repeats.typical, repeats=repeats)


def read_tests(
    paths: Sequence[Path], read: Callable[[Source], Read]
) -> tuple[list[Read], list[Finding]]:
    """In the order given, each once.

    A damaged test is refused if it was named, and else noted and passed over.
    """
    tests: dict[Path, Read] = {}
    findings: list[Finding] = []
    for path in paths:
        top = _folder_named(path.expanduser())
        for folder in _test_folders(top, findings):
            try:
                for source in _tests_of(folder):
                    real_folder = source.folder.resolve()
                    if real_folder not in tests:
                        tests[real_folder] = read(source)
            except InputError as error:
                if folder == top:
                    raise
                findings.append(_left_out(folder, first_line(error)))
    return list(tests.values()), findings


def newest() -> Path:
    marks = [folder / name for folder in _test_folders(RESULTS, []) for name in _MARKS]
    marks = [mark for mark in marks if mark.exists()]
    if not marks:
        raise InputError(f"There is no run in {RESULTS}/. Name a run's folder.")
    return max(marks, key=lambda mark: mark.stat().st_mtime).parent


def _folder_named(path: Path) -> Path:
    """A test's own file stands for its folder."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.is_dir():
        return path
    if path.name in _MARKS or path.name.startswith("mlperf_log_"):
        return path.parent
    raise InputError(f"{path} is a file. Name a run's folder, or a folder of LoadGen's logs.")


def _left_out(folder: object, reason: str) -> Finding:
    return Finding.warning("damaged-run", f"{folder} is left out: {reason}")


def _test_folders(top: Path, findings: list[Finding]) -> Iterator[Path]:
    """Those of runs, LoadGen logs, searches, sweeps and studies. Links are followed."""

    def note(error: OSError) -> None:
        findings.append(_left_out(error.filename, f"{error.strerror}."))

    # A link that leads up would bring in all that is around `top`.
    visited = set(top.resolve().parents)
    for name, subfolders, files in os.walk(top, onerror=note, followlinks=True):
        folder = Path(name)
        real_folder = folder.resolve()
        if real_folder in visited:
            subfolders.clear()
            continue
        visited.add(real_folder)
        if len(visited) > _MAX_FOLDERS:
            raise InputError(
                f"{top} has over {_MAX_FOLDERS:,} folders, too many to look through. Name the runs."
            )
        is_test = any(mark in files for mark in _MARKS)
        if is_test:
            yield folder
        is_series = any(mark in files for mark in _SERIES_FILES)
        if is_series or (is_test and folder == top):
            subfolders.clear()
        subfolders[:] = sorted(name for name in subfolders if not _is_passed_over(folder / name))


def _is_passed_over(folder: Path) -> bool:
    """Hidden folders, and those of a submission that hold no results of their own."""
    parent = folder.parent
    if folder.name.startswith("."):
        return True
    # The tree that `submit` wrote, and those that it archived, hold only copies of its runs.
    if folder.name in DIVISIONS:
        return (parent / "runs" / _SUBMISSION_MARK).exists()
    if "-earlier-tree" in folder.name:
        return (parent / _SUBMISSION_MARK).exists()
    # In a tree, a performance test stands for its whole scenario.
    if folder.name == "compliance":
        return is_submitter_folder(parent)
    if _BESIDE_PERFORMANCE.fullmatch(folder.name):
        has_performance_logs = (parent / PERFORMANCE_RUN).is_dir()
        is_our_run = (folder / RUN_FILE).exists()
        return has_performance_logs and not is_our_run
    return False


def _tests_of(folder: Path) -> list[Source]:
    if (folder / SEARCH_FILE).exists():
        return [_test_of_search(folder)]
    if (folder / SWEEP_FILE).exists():
        return [_test_of_sweep(folder)]
    if (folder / STUDY_FILE).exists():
        return _tests_of_study(folder)
    if (folder / REPEATS_FILE).exists():
        repeats = read_repeats(folder)
        return [Source(repeats.typical, repeats=repeats)]
    return [Source(folder)]


def _test_of_search(folder: Path) -> Source:
    """Its highest pass, or else its last test."""
    search = read_search(folder)
    last_probe = search.probes[-1].folder if search.probes else None
    test = folder / (search.best_probe or last_probe or "offline")
    if not test.is_dir():
        raise InputError(f"The search in {folder} has no finished probe to report on.")
    return Source(test, search=search)


def _test_of_sweep(folder: Path) -> Source:
    """Its highest pass, or else its first point."""
    sweep = read_sweep(folder)
    if not sweep.points:
        raise InputError(f"The sweep in {folder} has no finished point to report on.")
    point = sweep.best or sweep.points[0]
    return Source(folder / (point.folder or ""), sweep=sweep)


def _tests_of_study(folder: Path) -> list[Source]:
    """The starting and the best trial of each scenario."""
    study = read_study(folder)
    sources = []
    for scenario in study.identities:
        for trial in (study.start(scenario), study.best(scenario)):
            if trial is not None and trial.score:
                sources.append(Source(folder / trial.folder / (trial.probe or "")))
    return sources
