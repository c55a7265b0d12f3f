"""A dataset in OpenORCA's columns, from any supported file."""

import gzip
import hashlib
import io
import json
import re
import zlib
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from harness.base.errors import InputError
from harness.base.files import decode_text, read_bytes
from harness.data import tables
from harness.data.tables import MAX_DATASET_BYTES
from harness.data.token_rows import TokenRows

# Of MLCommons' pickles, unpacked.
OFFICIAL_SHA256 = "b64e66e54b6267f79eb4f9ccec52d466bab3ac94747ed258c3b0f337ed166fab"
CALIBRATION_SHA256 = "8d3333d7d2e84ad6f74efa1e954281160827d7833709f510baab7e2193a8dc4a"

# Names that `--dataset` takes in place of a path.
NAMED_FILES = {
    "sample": Path(__file__).with_name("sample.jsonl"),
    "openorca": Path("data/openorca.parquet"),
    "calibration": Path("data/calibration.parquet"),
}
# Parquet metadata by which a converted copy keeps the identity of its source, while its rows are unchanged.
SOURCE_KEY = b"tokenrig.source_sha256"
CONTENT_KEY = b"tokenrig.content_sha256"

_PROMPT_COLUMNS = ("tok_input", "question", "input")
_LLAMA2_PROMPT = re.compile(r"<s>\[INST\] (?:<<SYS>>\n(.*?)\n<</SYS>>\n\n)?(.*) \[/INST\]", re.DOTALL)


@dataclass(frozen=True, eq=False)
class Dataset:
    """Rows in file order. A column that the file lacks is None."""

    name: str
    rows: int
    file_sha256: str | None = None
    llama2_ids: TokenRows | None = None
    system_prompts: list[str] | None = None
    questions: list[str] | None = None
    references: list[str] | None = None
    converted_from: tuple[str, str] | None = None

    @cached_property
    def content_sha256(self) -> str:
        """The same for the same rows, whatever file format holds them."""
        digest = hashlib.sha256(json.dumps([self.system_prompts, self.questions, self.references]).encode())
        if self.llama2_ids is not None:
            digest.update(self.llama2_ids.offsets.tobytes())
            digest.update(self.llama2_ids.ids.tobytes())
        return digest.hexdigest()

    @property
    def source_sha256(self) -> str | None:
        """The hash of the file that these rows first came in; compare it with OFFICIAL_SHA256."""
        if self.converted_from is not None and self.converted_from[1] == self.content_sha256:
            return self.converted_from[0]
        return self.file_sha256


def dataset_path(name: str) -> Path:
    return NAMED_FILES.get(name) or Path(name).expanduser()


def read_dataset(name: str) -> Dataset:
    path = dataset_path(name)
    if path.is_dir():
        inside = sorted(file.name for file in path.iterdir() if _format_by_name(file))
        hint = f", such as {path / inside[0]}" if inside else ""
        raise InputError(f"The dataset {path} is a folder. Name one file{hint}.")
    if not path.exists():
        remedy = "Run `tokenrig data` to fetch it, or give" if name in NAMED_FILES else "Give"
        raise InputError(f"The dataset {path} does not exist. {remedy} --dataset a pickle, Parquet, JSONL or CSV.")
    status = path.stat()
    return _read(path.absolute(), status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=2)
def _read(path: Path, *_version: int) -> Dataset:
    data = read_bytes(path, MAX_DATASET_BYTES)
    if data.startswith(b"\x1f\x8b"):
        data = _gunzip(data, path)
    table = _read_table(data, path)
    columns = table.columns
    if not any(name in columns for name in _PROMPT_COLUMNS):
        raise InputError(
            f"{path} has no prompts. It needs a column called tok_input (Llama-2 ids), question or input, "
            f"and has {', '.join(columns)}."
        )
    system_prompts, questions = _conversations(table)
    source, content = (table.metadata.get(key, b"").decode() for key in (SOURCE_KEY, CONTENT_KEY))
    return Dataset(
        name=str(path),
        rows=len(next(iter(columns.values()))),
        file_sha256=hashlib.sha256(data).hexdigest(),
        llama2_ids=_token_rows(table) if "tok_input" in columns else None,
        system_prompts=system_prompts,
        questions=questions,
        references=_texts(table, "output" if "output" in columns else "response"),
        converted_from=(source, content) if source else None,
    )


def _gunzip(data: bytes, path: Path) -> bytes:
    try:
        with gzip.open(io.BytesIO(data)) as file:
            # Seeking unpacks and keeps nothing, so a file that is too large costs no memory.
            if file.seek(MAX_DATASET_BYTES + 1) > MAX_DATASET_BYTES:
                raise InputError(f"{path} unpacks to over {MAX_DATASET_BYTES >> 30} GiB, the limit.")
            file.seek(0)
            return file.read()
    except (EOFError, OSError, zlib.error) as error:
        raise InputError(f"{path} is cut off or damaged ({error}). Download it again.") from None


def _format_by_name(path: Path) -> str | None:
    match = re.search(r"\.(pkl|pickle|parquet|jsonl|ndjson|json|csv|tsv)(\.gz)?$", path.name.lower())
    return match[1] if match else None


def _read_table(data: bytes, path: Path) -> tables.Table:
    """Go by the content, since files get renamed; the name only decides what a damaged file was meant to be."""
    named = _format_by_name(path)
    if not data.strip():
        raise InputError(f"{path} is empty.")
    if data.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` where it came from.")
    if data.startswith(b"\x80"):
        return tables.read_pickle(data, path)
    if data.startswith(b"PAR1") or named == "parquet":
        return tables.read_parquet(data, path)
    if named in ("pkl", "pickle"):
        return tables.read_pickle(data, path)
    text = decode_text(data, path)
    if text.lstrip().startswith("{") or named in ("jsonl", "ndjson", "json"):
        return tables.read_json_lines(text, path)
    return tables.read_csv(text, path, known_columns=_PROMPT_COLUMNS)


def _texts(table: tables.Table, name: str) -> list[str] | None:
    if name not in table.columns:
        return None
    texts = []
    for row, value in enumerate(table.columns[name]):
        if isinstance(value, list | dict | bytes | np.ndarray):
            raise InputError(f"{table.where(row)}: {name} must be text, not a {type(value).__name__}.")
        missing = value is None or (isinstance(value, float) and np.isnan(value))
        texts.append("" if missing else str(value))
    return texts


def _conversations(table: tables.Table) -> tuple[list[str] | None, list[str] | None]:
    """Each row's system prompt and question, taken out of the formatted `input` if need be."""
    column = "question" if "question" in table.columns else "input"
    questions = _texts(table, column)
    if questions is None:
        return None, None
    system_prompts = _texts(table, "system_prompt") or [""] * len(questions)
    for row, text in enumerate(questions):
        if not text.strip():
            raise InputError(f"{table.where(row)}: {column} is empty.")
        if column == "input" and (match := _LLAMA2_PROMPT.fullmatch(text)):
            system_prompts[row], questions[row] = match[1] or "", match[2]
    return system_prompts, questions


def _token_rows(table: tables.Table) -> TokenRows:
    rows = []
    for row, value in enumerate(table.columns["tok_input"]):
        ids = _as_ids(value)
        if ids is None:
            raise InputError(
                f"{table.where(row)}: tok_input must be a list of token ids such as [1, 518, 25580], not {value!r:.60}."
            )
        rows.append(ids)
    return TokenRows.from_rows(rows)


def _as_ids(value: Any) -> np.ndarray | None:
    try:
        if isinstance(value, str):  # a CSV cell, as Python or NumPy prints a list
            if value.count("[") != value.count("]"):
                return None
            value = [int(part) for part in value.strip().strip("[]").replace(",", " ").split()]
        ids = np.asarray(value)
    except ValueError:
        return None
    usable = ids.ndim == 1 and ids.size > 0 and ids.dtype.kind in "iu" and ids.min() >= 0 and ids.max() < 2**31
    return ids if usable else None
