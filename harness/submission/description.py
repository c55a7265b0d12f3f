"""What a submission says about its system and its weights: detected where it can be, the user's otherwise."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from harness.base.errors import InputError, suggest
from harness.base.files import parse_yaml, read_text
from harness.base.findings import Finding
from harness.base.schema import check_format_version
from harness.data.checkpoint import Checkpoint
from harness.data.manifest import Manifest, read_manifest
from harness.preflight.quantization import Quantization
from harness.rules.fields import (
    MEASUREMENT_FIELDS,
    SIMULATED_MARK,
    SYSTEM_FIELDS,
    SYSTEM_NOTE_FIELDS,
    says_retrained,
    wrong_values,
)
from harness.rules.layout import Division

DESCRIPTION_FORMAT_VERSION = 1

Fields = dict[str, str]

_OWN_FIELDS = {
    "system_id": "the name of the system's folders",
    "calibration": "how the weights were quantized and on which data, in a paragraph",
}
_BANDWIDTH_HINT = "the path from the network cards to the accelerators, and what shows that it is fast enough"
_HINTS = {**SYSTEM_FIELDS, **MEASUREMENT_FIELDS, **_OWN_FIELDS}
_HARDWARE = [name for name in SYSTEM_FIELDS if name.startswith(("host_", "accelerator"))]
_VERIFIABLE = (
    *("framework", "other_software_stack", "accelerators_per_node", "accelerator_model_name"),
    *("starting_weights_filename", "weight_data_types"),
)
_FOLDER_NAME = re.compile(r"\w[\w.+-]{0,99}")
_DTYPE_NAMES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
_MOCK_NOTE = f"{SIMULATED_MARK} a mock submission. No model ran, and every figure comes from a cost model."
_MOCK_DEFAULTS = {"number_of_nodes": "1", "submitter": "mock", "status": "rdi", "system_name": "Mock system"}
# What a host with GPUs and a checkpoint from `tokenrig quantize` would tell, and a mock cannot.
_MOCK_DETECTED = {
    "accelerators_per_node": "0",
    "accelerator_model_name": "N/A",
    "accelerator_memory_capacity": "N/A",
    "framework": "tokenrig's simulated engine",
    "starting_weights_filename": "none",
    "weight_data_types": "none",
    "weight_transformations": "none",
    "calibration": "No weights were loaded, so nothing was calibrated.",
}


@dataclass(frozen=True)
class Description:
    system_id: str
    system: Fields
    measurements: Fields
    calibration: str
    # Empty while the document is owed.
    bandwidth: str
    mock: bool
    # For a mock on placeholders: the form that a real submission would ask for.
    form: str | None
    findings: list[Finding]

    def folder_of(self, benchmark_folder: str) -> str:
        """Only the reference model may go by the benchmark's own name."""
        return f"simulated-{benchmark_folder}" if self.mock else benchmark_folder


class IncompleteDescription(InputError):
    rule = "system-description"

    def __init__(self, message: str, form: str) -> None:
        super().__init__(message)
        self.form = form


def describe(path: Path | None, detected: Fields, division: Division, *, mock: bool = False) -> Description:
    """The user's file wins over what was detected. All that is missing or wrong is raised at once."""
    given = read_description(path) if path else {}
    detected = {"system_type": "datacenter", "input_data_types": "int32", "retraining": "No", **detected}
    if mock:
        detected |= _MOCK_DETECTED
    fields = {**dict.fromkeys(SYSTEM_NOTE_FIELDS, ""), **detected}
    fields |= {name: value for name, value in given.items() if value or name not in fields}
    fields["division"] = division
    missing = [name for name in _HINTS if not fields.get(name)]
    findings = _notes(path, given) + _contradictions(path, given, detected)
    form = None
    if mock and path is None:
        form = _form(missing, detected)
        fields |= {name: _MOCK_DEFAULTS.get(name, "N/A") for name in missing}
        missing = []

    problems = [f"{name}: {_HINTS[name]}" for name in missing] + wrong_values(fields)
    problems += [
        f"{name} is {fields[name]!r:.40}, but it names a folder: use letters, digits and . _ + - only"
        for name in ("submitter", "system_id")
        if fields.get(name) and not _FOLDER_NAME.fullmatch(fields[name])
    ]
    if not mock and given.get("division", "").lower() not in ("", division):
        problems.append(f"division is {given['division']!r:.40}, but --division is {division}")
    if division == "closed" and says_retrained(fields):
        problems.append("retraining is for the open division only")
    if problems:
        message = f"{path or 'The system description'} has {len(problems)} field(s) to fill in or mend:"
        lines = [message, *problems, *(finding.message for finding in findings if finding.severity != "info")]
        raise IncompleteDescription("\n  ".join(lines), _form(missing, detected))
    if mock:
        fields["system_id"] += "" if "simulated" in fields["system_id"] else "_simulated"
        fields["system_name"] += " (simulated)"
        fields |= {name: f"{_MOCK_NOTE} {fields[name]}".strip() for name in ("hw_notes", "sw_notes")}
    if taken := [f"{name} {detected[name]}" for name in _HARDWARE if name in detected and not given.get(name)]:
        findings.append(Finding.info("detected", f"Detected here, and to be confirmed by you: {'; '.join(taken)}."))
    bandwidth = fields.pop("bandwidth", "")
    system = {name: fields[name] for name in sorted(fields) if name not in MEASUREMENT_FIELDS | _OWN_FIELDS}
    measurements = {name: fields[name] for name in MEASUREMENT_FIELDS}
    return Description(
        fields["system_id"], system, measurements, fields["calibration"], bandwidth, mock, form, findings
    )


def read_description(path: Path) -> Fields:
    """YAML, or a system's JSON from an earlier round. Every value comes back as text, as it was typed."""
    text = read_text(path)
    # JSON may be indented with tabs, which YAML forbids.
    text = text.replace("\t", " ") if text.lstrip().startswith("{") else text
    if not isinstance(parse_yaml(text, path), dict):
        raise InputError(f"{path} must hold `field: value` lines, or a JSON object.")
    fields: Fields = {}
    known = {_plain(name): name for name in (*_HINTS, *SYSTEM_NOTE_FIELDS, "bandwidth")}
    for key, value in _as_typed(text).items():
        name = known.get(_plain(key), _plain(key))
        if not isinstance(value, str):
            raise InputError(f"{path}: {key} must be one piece of text. Put quotes around it.")
        if name in fields:
            raise InputError(f"{path}: {name} is given twice.")
        # JSON writes some characters as two escapes, which YAML leaves apart.
        value = "" if value in ("~", "null") else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        value = value.strip()
        fields[name] = value.lower() if name in ("status", "system_type") else value
    check_format_version(fields.pop("format_version", "") or 1, path, DESCRIPTION_FORMAT_VERSION)
    return fields


def describe_weights(checkpoint: Checkpoint, engine_options: Iterable[Mapping[str, Any]]) -> Fields:
    """Only a manifest can tell how weights were quantized. `engine_options` are each scenario's."""
    manifest = read_manifest(checkpoint.folder)
    if manifest is not None and manifest.fingerprint == checkpoint.fingerprint:
        return {
            "starting_weights_filename": manifest.source.name,
            "weight_data_types": manifest.weight_dtype,
            "weight_transformations": f"quantization ({manifest.recipe})",
            "calibration": _calibration_notes(manifest),
        }
    dtype = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    quantized_on_load = any(
        options.get("quantization") or "8" in str(options.get("kv_cache_dtype")) for options in engine_options
    )
    if quantized_on_load or Quantization.of(checkpoint).method or dtype not in _DTYPE_NAMES:
        return {}
    return {
        "starting_weights_filename": checkpoint.name,
        "weight_data_types": _DTYPE_NAMES[dtype],
        "weight_transformations": "none",
        "calibration": "The weights are used as published, so nothing was calibrated.",
    }


def _calibration_notes(manifest: Manifest) -> str:
    calibration = manifest.calibration
    data = "It needed no data."
    if calibration is not None:
        source = "MLPerf's calibration set" if calibration.is_official else calibration.dataset
        data = (
            f"It saw {calibration.samples:,} rows of {source} (SHA-256 {calibration.source_sha256}), "
            f"each of at most {calibration.max_length:,} tokens."
        )
    versions = ", ".join(f"{name} {version}" for name, version in manifest.versions.items())
    return (
        f"{manifest.method}\n\nThe checkpoint was made from {manifest.source.name} by "
        f"`tokenrig quantize --recipe {manifest.recipe}`, with {versions}. {data}\n\n"
        f"```json\n{json.dumps(manifest.settings, indent=2)}\n```"
    )


def _notes(path: Path | None, given: Fields) -> list[Finding]:
    return [
        Finding.warning("system-description", f"{path}: {name} is no known field.{hint}")
        for name in given
        if name not in _HINTS
        and name not in SYSTEM_NOTE_FIELDS
        and (hint := suggest(name, [known for known in _HINTS if known not in given]))
    ]


def _contradictions(path: Path | None, given: Fields, detected: Fields) -> list[Finding]:
    """A description outlives the software and the checkpoint that it was written for."""
    software = f"{detected.get('framework', '')}, {detected.get('other_software_stack', '')}".lower()
    versions = dict(re.findall(r"([a-z][\w-]+) (\d[\w.+]*)", software))
    findings = []
    for name in _VERIFIABLE:
        stated, used = given.get(name, "").lower(), detected.get(name, "")
        if name in ("framework", "other_software_stack"):
            # It names the engine, and gives each package the version that ran, or the start of that.
            engine = "simulated" if "simulated" in used else used.lower().partition(" ")[0].partition("-")[0]
            agrees = (name != "framework" or engine in stated) and all(
                re.match(rf"{re.escape(said)}(?!\d)", version)
                for package, version in versions.items()
                for said in re.findall(rf"{re.escape(package)}[ =:v-]+(\d+(?:\.\d+)*)", stated)
            )
        else:
            # It has each word that holds a digit, such as MI300X, 70b or fp8.
            marks = re.findall(r"[a-z]*\d[a-z\d]*", Path(used).name.lower()) if used != "0" else []
            agrees = set(marks) <= set(re.findall(r"[a-z\d]+", stated))
        if stated and used and not agrees:
            message = f"{path}: {name} is {given[name]!r:.200}, but the runs use {used}."
            findings.append(Finding.warning("system-description", message))
    return findings


def _form(missing: list[str], detected: Fields) -> str:
    lines = [f"format_version: {DESCRIPTION_FORMAT_VERSION}", "", "# Fill these in."]
    lines += [f'{name}: ""  # {_HINTS[name]}' for name in missing]
    lines += ["", "# Detected afresh each time. To correct one, remove its #."]
    lines += [f"# {name}: {json.dumps(value)}" for name, value in detected.items() if name != "calibration"]
    lines += [
        "",
        "# For the bandwidth document, which is owed until you give this.",
        f'# bandwidth: ""  # {_BANDWIDTH_HINT}',
    ]
    lines += ["", "# Optional.", *(f'# {name}: ""' for name in SYSTEM_NOTE_FIELDS if name not in detected)]
    return "\n".join(lines) + "\n"


def _as_typed(text: str) -> Mapping[str, Any]:
    """YAML's own types would turn `No` into false and `22.10` into 22.1."""
    values: Mapping[str, Any] = yaml.load(text, yaml.BaseLoader)
    return values


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())
