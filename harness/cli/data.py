"""`tokenrig data`."""

from pathlib import Path
from typing import Annotated

import typer

from harness.base.console import make_console, print_findings
from harness.base.errors import InputError
from harness.cli import options
from harness.cli.output import finish


def data(
    dataset: Annotated[str | None, typer.Option(metavar="FILE", help="Verify and convert this copy.")] = None,
    url: Annotated[str | None, typer.Option(help="A mirror of the folder with MLCommons' two files.")] = None,
    calibration_only: Annotated[bool, typer.Option("--calibration-only", help="Download the 1,000 rows only.")] = False,
    rebuild: Annotated[bool, typer.Option("--rebuild", help="Apply the official recipe to OpenOrca.")] = False,
    source: Annotated[
        str | None, typer.Option(metavar="FILE", help="For --rebuild: 1M-GPT4-Augmented.parquet, if not from the hub.")
    ] = None,
    samples: Annotated[int | None, typer.Option(min=1, help="For --rebuild: draw so many rows, for trials.")] = None,
    model: Annotated[str | None, typer.Option(help="Llama 2's tokenizer.model, or a folder that has it.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", show_default="data", help="Where to write.")] = None,
    as_json: options.Json = False,
) -> None:
    """Download or rebuild MLPerf's OpenORCA set, or verify a copy, and store it as Parquet."""
    from harness.base.locks import locked
    from harness.base.progress import ProgressView
    from harness.data import acquire
    from harness.data.conversion import finding_for
    from harness.data.dataset import NAMED_FILES
    from harness.data.openorca import ROWS
    from harness.data.rebuild import HUB_SOURCE

    if sum([dataset is not None, url is not None or calibration_only, rebuild]) > 1:
        raise InputError("Choose one way: a download (--url, --calibration-only), --dataset FILE, or --rebuild.")
    if not rebuild and (source is not None or samples is not None):
        raise InputError("--source and --samples go with --rebuild.")
    if rebuild and model is None:
        raise InputError("Rebuilding needs Llama 2's tokenizer. Give --model the folder of any Llama 2 checkpoint.")
    folder = out.expanduser() if out else NAMED_FILES["openorca"].parent
    view = ProgressView(make_console(stderr=True))
    with locked(folder / ".lock", "data"):
        if rebuild and model is not None:
            files = acquire.rebuild_from(HUB_SOURCE if source is None else source, model, samples or ROWS, folder, view)
        elif dataset is not None:
            files = acquire.convert_copy(dataset, model, folder)
        else:
            names = ["calibration"] if calibration_only else list(acquire.FILE_NAMES)
            files = acquire.fetch_official(acquire.MLCOMMONS_URL if url is None else url, names, folder, view)
    findings = [finding_for(file) for file in files]
    passed = all(file.official for file in files)
    result = {
        "passed": passed,
        "files": [{"path": file.path.absolute(), "rows": file.rows, "official": file.official} for file in files],
        "findings": findings,
    }
    finish(result, lambda console: print_findings(console, findings), as_json=as_json, passed=passed)
