"""A Hugging Face checkpoint: where it is, what it is, and its fingerprint, without loading weights."""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.base.errors import InputError, first_line
from harness.base.files import read_text, read_yaml, shipped_file

_LLAMA2_TOKENIZER_SHA256 = "9e556afd44213b6bd1be2b850ebbbd98f5481437a8021afaf58ee7fb1818d347"
_LLAMA2_PIECES = {"▁[": 518, "INST": 25580, "▁": 29871}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_FILES = ["*.json", "*.safetensors", "*.model", "*.txt", "*.jinja"]
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".onnx", ".data")
_MAX_JSON_BYTES = 128 << 20
_SAMPLED_BYTES = 16 << 10


class CheckpointNotHere(InputError):
    """Neither a folder nor downloaded; a dry run goes on without it."""


class NotDownloaded(CheckpointNotHere):
    """It may be on the hub."""


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json_object(self.folder / "config.json")

    @property
    def vocab_size(self) -> int | None:
        return self.config.get("vocab_size")

    @property
    def eos_ids(self) -> tuple[int, ...]:
        generation = self.folder / "generation_config.json"
        ids = read_json_object(generation).get("eos_token_id") if generation.exists() else None
        if ids is None:
            ids = self.config.get("eos_token_id")
        return (ids,) if isinstance(ids, int) else tuple(ids or ())

    @property
    def has_llama2_tokenizer(self) -> bool:
        """Whether the dataset's stored ids mean to this model what they mean to Llama 2."""
        if (self.config.get("model_type"), self.vocab_size) != ("llama", 32000):
            return False
        fast, slow = self.folder / "tokenizer.json", self.folder / "tokenizer.model"
        if fast.exists():
            vocabulary = read_json_object(fast).get("model", {}).get("vocab")
            return isinstance(vocabulary, dict) and _LLAMA2_PIECES.items() <= vocabulary.items()
        return not slow.exists() or hashlib.sha256(slow.read_bytes()).hexdigest() == _LLAMA2_TOKENIZER_SHA256

    def has_shape_of(self, model: str) -> bool:
        shape = read_yaml(shipped_file("models", model))
        return all(self.config.get(key) == value for key, value in shape.items())

    @property
    def weight_files(self) -> list[Path]:
        return sorted(path for path in self.folder.iterdir() if path.suffix in _WEIGHT_SUFFIXES)

    @cached_property
    def fingerprint(self) -> str:
        """SHA-256 of the config, every tensor header and the start of every tensor.

        That takes seconds on 70 GB and covers each quantization scale whole, so it tells checkpoints apart.
        It is no proof against damage in the middle of a tensor.
        """
        digest = hashlib.sha256(json.dumps(self.config, sort_keys=True).encode())
        for path in self.weight_files:
            size = path.stat().st_size
            digest.update(f"{path.name}:{size}".encode())
            starts = list(range(0, size, max(size // 256, _SAMPLED_BYTES)))
            if path.suffix == ".safetensors":
                tensors, data_start = read_safetensors_header(path)
                digest.update(json.dumps(tensors, sort_keys=True).encode())
                starts = sorted(data_start + tensor["data_offsets"][0] for tensor in tensors.values())
            with path.open("rb") as file:
                for start in starts:
                    file.seek(start)
                    digest.update(file.read(_SAMPLED_BYTES))
        return digest.hexdigest()


def find_checkpoint(name: str, *, download: bool = True) -> Checkpoint:
    """A local folder, or a model on the Hugging Face hub, which is fetched unless already cached."""
    folder = Path(name).expanduser()
    if not folder.exists():
        # `checkpoints/` is where `tokenrig quantize` writes, and no name on the hub.
        if not _HUB_NAME.fullmatch(name) or folder.parent.exists() or folder.parent.name == "checkpoints":
            raise CheckpointNotHere(
                f"The model folder {folder} does not exist. Give --model a Hugging Face folder or a hub name "
                "such as owner/model; `tokenrig quantize` makes an FP8 one."
            )
        folder = _from_hub(name, download)
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} is not a model folder: it has no config.json.")
    return Checkpoint(name, folder.absolute())


def _from_hub(name: str, download: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError

    try:
        # A complete cached copy spares every run a network round trip, or its timeout.
        folder = Path(snapshot_download(name, allow_patterns=_HUB_FILES, local_files_only=True))
        if _is_complete(folder):
            return folder
    except (LocalEntryNotFoundError, OSError, ValueError):
        pass
    if not download:
        raise NotDownloaded(f"The model {name} has not been downloaded yet.")
    try:
        return Path(snapshot_download(name, allow_patterns=_HUB_FILES, ignore_patterns=["*/*"]))
    except GatedRepoError:
        raise InputError(
            f"The model {name} is gated. Request access at https://huggingface.co/{name} and set HF_TOKEN, "
            "or size the machine meanwhile with a rehearsal system."
        ) from None
    except Exception as error:  # each HTTP client has errors of its own
        raise InputError(
            f"The model {name} is not a folder here and could not be downloaded ({first_line(error)}). "
            "Check the name, the network and HF_TOKEN."
        ) from None


def _is_complete(folder: Path) -> bool:
    index = folder / "model.safetensors.index.json"
    weights = read_json_object(index)["weight_map"].values() if index.exists() else ["model.safetensors"]
    has_tokenizer = any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model"))
    return has_tokenizer and all((folder / name).exists() for name in {"config.json", *weights})


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path, _MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {first_line(error)}.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return value


def read_safetensors_header(path: Path) -> tuple[dict[str, dict[str, Any]], int]:
    """Each tensor's dtype, shape and data_offsets, and the position in the file that those count from."""
    try:
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            tensors = json.loads(file.read(min(header_bytes, _MAX_JSON_BYTES)))
        tensors.pop("__metadata__", None)
        end = max((tensor["data_offsets"][1] for tensor in tensors.values()), default=0)
        missing_bytes = 8 + header_bytes + end - path.stat().st_size
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise InputError(f"{path} is not a readable safetensors file. Download or copy it again.") from None
    if missing_bytes > 0:
        raise InputError(f"{path} is cut off: {missing_bytes:,} bytes are missing. Download or copy it again.")
    return tensors, 8 + header_bytes
