"""The three ways to get the dataset into a folder: download, convert a copy, or rebuild."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from harness.base.folders import format_bytes
from harness.data import openorca
from harness.data.conversion import OFFICIAL_HASHES, Stored, already_stored, calibration_rows, store
from harness.data.dataset import read_dataset
from harness.data.download import download
from harness.data.rebuild import rebuild

if TYPE_CHECKING:
    from harness.base.progress import ProgressView

MLCOMMONS_URL = "https://inference.mlcommons-storage.org/open_orca"
# The small one first: it shows soonest whether the server can be reached.
FILE_NAMES = {
    "calibration": "open_orca_gpt4_tokenized_llama.calibration_1000.pkl.gz",
    "openorca": "open_orca_gpt4_tokenized_llama.sampled_24576.pkl.gz",
}


def fetch_official(url: str, names: Sequence[str], folder: Path, view: "ProgressView") -> list[Stored]:
    """The pickles are kept beside the Parquet files, since the official scorer reads nothing else."""
    files = []
    for name in names:
        if (stored := already_stored(folder, name)) is None:
            path = folder / FILE_NAMES[name]
            with view.activity(f"Downloading {path.name}"):
                address = f"{url.rstrip('/')}/{path.name}"
                download(address, path, OFFICIAL_HASHES[name], lambda size: view.tick(f", {format_bytes(size)}"))
            stored = store(read_dataset(str(path)), folder)
        files.append(stored)
    return files


def convert_copy(name: str, model: str | None, folder: Path) -> list[Stored]:
    dataset = read_dataset(name)
    stored = store(dataset, folder, openorca.Llama2Tokenizer(model) if model else None)
    return [stored, store(calibration_rows(dataset), folder)] if stored.official == "openorca" else [stored]


def rebuild_from(source: str, model: str, rows: int, folder: Path, view: "ProgressView") -> list[Stored]:
    tokenizer = openorca.Llama2Tokenizer(model)
    for abandoned in folder.glob(".rebuild-*"):
        shutil.rmtree(abandoned)
    with view.activity(f"Filtering {source}"):
        dataset = rebuild(
            source, tokenizer, rows, folder, lambda done, total: view.tick(f", {done:,} of {total:,} rows")
        )
    return [store(dataset, folder, tokenizer), store(calibration_rows(dataset), folder)]
