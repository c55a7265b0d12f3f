"""Which tests the paths given to `report` stand for."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.base.errors import InputError
from harness.logs.detail_log import DETAIL_LOG
from harness.runs.folder import RESULTS
from harness.runs.record import RUN_FILE
from harness.tuning.search_record import SEARCH_FILE, SearchRecord, read_search
from harness.tuning.study import STUDY_FILE, read_study

MAX_RUNS = 26
_MAX_FOLDERS = 20_000
_MARKS = (RUN_FILE, DETAIL_LOG, SEARCH_FILE, STUDY_FILE)


@dataclass(frozen=True)
class Source:
    folder: Path
    search: SearchRecord | None = None


def find_sources(paths: Sequence[Path]) -> list[Source]:
    """In the order given, each once. With no paths, the newest in results/."""
    sources: dict[Path, Source] = {}
    for path in [path.expanduser() for path in paths] or [_newest()]:
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        if not path.is_dir() and not (path.name in _MARKS or path.name.startswith("mlperf_log_")):
            raise InputError(f"{path} is a file. Name a run's folder, or a folder of LoadGen's logs.")
        found = False
        for source in _under(path if path.is_dir() else path.parent):
            sources.setdefault(source.folder.resolve(), source)
            found = True
            if len(sources) > MAX_RUNS:
                raise InputError(f"That makes over {MAX_RUNS} runs, the limit for one page. Name fewer.")
        if not found:
            raise InputError(
                f"{path} holds no test to report on: neither {RUN_FILE} nor {DETAIL_LOG} is in or under it."
            )
    return list(sources.values())


def _newest() -> Path:
    marks = [mark for name in _MARKS for mark in RESULTS.glob(f"*/{name}")]
    if not marks:
        raise InputError(f"There is no run in {RESULTS}/. Name a run's folder.")
    return max(marks, key=lambda mark: mark.stat().st_mtime).parent


def _under(top: Path) -> Iterator[Source]:
    for count, (name, subfolders, files) in enumerate(os.walk(top)):
        if count > _MAX_FOLDERS:
            raise InputError(f"{top} has over {_MAX_FOLDERS:,} folders, too many to look through. Name the runs.")
        folder = Path(name)
        if not set(files).isdisjoint(_MARKS):
            subfolders.clear()
            yield from _tests_of(folder)
        # In a submission tree, the accuracy is shown with its performance test. `submit` keeps each run twice.
        left_out = {"compliance", "TEST06", *["accuracy"] * ("performance" in subfolders)}
        if (folder / "runs" / ".submission").exists():
            left_out |= {"closed", "open"}
        subfolders[:] = sorted(name for name in subfolders if name not in left_out and not name.startswith("."))


def _tests_of(folder: Path) -> Iterator[Source]:
    """A search stands for the probe of its answer, and a study for its starting point and its best trials."""
    if (folder / SEARCH_FILE).exists():
        search = read_search(folder)
        last = search.probes[-1].folder if search.probes else None
        if not (test := folder / (search.best_probe or last or "offline")).is_dir():
            raise InputError(f"The search in {folder} has no finished probe to report on.")
        yield Source(test, search)
    elif (folder / STUDY_FILE).exists():
        study = read_study(folder)
        trials = [trial for scenario in study.identities for trial in (study.start(scenario), study.best(scenario))]
        yield from (Source(folder / trial.folder / (trial.probe or "")) for trial in trials if trial and trial.score)
    else:
        yield Source(folder)
