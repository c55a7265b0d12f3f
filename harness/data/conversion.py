"""Tell whether a dataset is MLPerf's, and store it as Parquet under a name that says which."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.base.errors import InputError
from harness.base.files import replacing
from harness.base.findings import Finding
from harness.data import openorca
from harness.data.dataset import (
    CALIBRATION_SHA256,
    CONTENT_KEY,
    NAMED_FILES,
    OFFICIAL_SHA256,
    SOURCE_KEY,
    Dataset,
    read_dataset,
)
from harness.data.token_rows import TokenRows

OFFICIAL_HASHES = {"openorca": OFFICIAL_SHA256, "calibration": CALIBRATION_SHA256}


@dataclass(frozen=True)
class Stored:
    path: Path
    rows: int
    # "openorca" or "calibration"; None for any other rows.
    official: str | None
    evidence: str


def identify(dataset: Dataset, tokenizer: openorca.Llama2Tokenizer | None) -> tuple[str | None, str]:
    """Which official set it is, if any, and how that is known."""
    for name, sha256 in OFFICIAL_HASHES.items():
        if dataset.source_sha256 == sha256:
            return name, "its source has the SHA-256 of MLCommons' file"
    if dataset.content_sha256 == openorca.CALIBRATION_CONTENT_SHA256:
        return "calibration", "every prompt id and all text match MLCommons' file"
    if dataset.rows != openorca.ROWS:
        other = ", or differs from the calibration set" if dataset.rows == openorca.CALIBRATION_ROWS else ""
        return None, f"it has {dataset.rows:,} rows, not {openorca.ROWS:,}{other}"
    ids, system_prompts, questions = dataset.llama2_ids, dataset.system_prompts, dataset.questions
    if ids is None or system_prompts is None or questions is None or dataset.references is None:
        return None, "it lacks one of the columns tok_input, question and output"
    if calibration_rows(dataset).content_sha256 != openorca.CALIBRATION_CONTENT_SHA256:
        return None, "the calibration rows drawn from it are not the official ones"
    if tokenizer is None:
        return None, "its hash is not that of MLCommons' file. To verify it row by row, give --model"
    for row, prompt in enumerate(tokenizer.encode_prompts(system_prompts, questions)):
        if prompt != ids[row]:
            return None, f"the ids of row {row} are not those of its text"
    reference_tokens = [len(reference) for reference in tokenizer.encode(dataset.references)]
    if openorca.lengths_sha256(ids.lengths.tolist(), reference_tokens) != openorca.LENGTHS_SHA256:
        return None, "the lengths of its prompts or references are not the official ones"
    return "openorca", "every row has the official lengths, and the calibration rows drawn from it match exactly"


def calibration_rows(dataset: Dataset) -> Dataset:
    rows = openorca.draw_calibration_rows(dataset.rows)

    def pick(column: Any) -> Any:
        return None if column is None else [column[row] for row in rows]

    return Dataset(
        name=f"{Path(dataset.name).stem}-calibration",
        rows=len(rows),
        llama2_ids=dataset.llama2_ids and TokenRows.from_rows(pick(dataset.llama2_ids)),
        system_prompts=pick(dataset.system_prompts),
        questions=pick(dataset.questions),
        references=pick(dataset.references),
    )


def store(dataset: Dataset, folder: Path, tokenizer: openorca.Llama2Tokenizer | None = None) -> Stored:
    """Only official rows get an official name. Others are named by their content, so nothing is overwritten."""
    official, evidence = identify(dataset, tokenizer)
    stem = Path(dataset.name).name.partition(".")[0].removesuffix(f"-{dataset.content_sha256[:8]}")
    path = folder / (NAMED_FILES[official].name if official else f"{stem}-{dataset.content_sha256[:8]}.parquet")
    if official and path.exists() and not already_stored(folder, official):
        spare = (path.with_name(f"{path.name}.replaced-{number}") for number in range(1, 1000))
        path.rename(next(other for other in spare if not other.exists()))
    if not (official and path.exists()):
        source_sha256 = OFFICIAL_HASHES[official] if official else dataset.source_sha256
        _write_parquet(replace(dataset, file_sha256=source_sha256, converted_from=None), path)
    return Stored(path, dataset.rows, official, evidence)


def already_stored(folder: Path, name: str) -> Stored | None:
    path = folder / NAMED_FILES[name].name
    try:
        dataset = read_dataset(str(path))
    except InputError:
        return None
    if dataset.source_sha256 != OFFICIAL_HASHES[name]:
        return None
    return Stored(path, dataset.rows, name, "it was verified when stored, and its rows are unchanged")


def finding_for(stored: Stored) -> Finding:
    if stored.official is None:
        message = f"{stored.path} is not MLPerf's data, so it serves for trials only: {stored.evidence}."
        return Finding.error("not-official", message)
    which = "evaluation" if stored.official == "openorca" else "calibration"
    return Finding.info("official", f"{stored.path} is MLPerf's {which} set: {stored.evidence}.")


def _write_parquet(dataset: Dataset, path: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    ids = dataset.llama2_ids
    columns = {
        "system_prompt": dataset.system_prompts,
        "question": dataset.questions,
        "output": dataset.references,
        "tok_input": ids and pyarrow.LargeListArray.from_arrays(ids.offsets, ids.ids),
    }
    metadata = {SOURCE_KEY: dataset.file_sha256 or "", CONTENT_KEY: dataset.content_sha256}
    try:
        table = pyarrow.table({name: cells for name, cells in columns.items() if cells is not None}, metadata=metadata)
    except UnicodeEncodeError as error:
        raise InputError(f"{dataset.name} holds text that is not valid Unicode: {error.object!r:.80}.") from None
    with replacing(path) as partial:
        pyarrow.parquet.write_table(table, partial, compression="zstd")
