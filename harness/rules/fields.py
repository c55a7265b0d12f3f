"""The fields of a system's JSON and of measurements.json, and what makes them valid."""

from collections.abc import Mapping
from typing import Any

# Each must have a value. The text says what belongs there.
SYSTEM_FIELDS = {
    "division": "closed or open",
    "submitter": "your organization, as its folder will be called",
    "system_type": "datacenter",
    "status": "available, preview or rdi",
    "system_name": "as the results table will show it",
    "number_of_nodes": "such as 1",
    "host_processor_model_name": "such as AMD EPYC 9374F",
    "host_processors_per_node": "sockets",
    "host_processor_core_count": "cores in each socket",
    "host_memory_capacity": "such as 1.5 TB",
    "host_memory_configuration": "such as 24x 64 GB DDR5",
    "host_storage_capacity": "such as 3.84 TB",
    "host_storage_type": "such as NVMe SSD",
    "host_networking": "such as Ethernet",
    "host_network_card_count": "such as 2x 100 GbE",
    "host_networking_topology": "such as one switch",
    "accelerators_per_node": "those that the runs use",
    "accelerator_model_name": "such as AMD Instinct MI300X",
    "accelerator_memory_capacity": "of each, such as 192 GB",
    "accelerator_host_interconnect": "such as PCIe Gen5 x16",
    "accelerator_memory_configuration": "such as HBM3",
    "accelerator_interconnect": "such as XGMI, NVLink or N/A",
    "cooling": "such as air or liquid",
    "framework": "the engine and its version",
    "operating_system": "with its version",
    "other_software_stack": "drivers and libraries, with versions",
}
# Each must be there, and may be empty.
SYSTEM_NOTE_FIELDS = (
    "host_processor_frequency",
    "host_processor_caches",
    "host_processor_interconnect",
    "accelerator_frequency",
    "accelerator_interconnect_topology",
    "accelerator_on-chip_memories",
    "hw_notes",
    "sw_notes",
    "system_type_detail",
)
MEASUREMENT_FIELDS = {
    "input_data_types": "such as int32",
    "retraining": "No, in the closed division",
    "starting_weights_filename": "the reference model's name on the hub",
    "weight_data_types": "such as fp8",
    "weight_transformations": "such as quantization, or none",
}

# How the notes of a mock submission begin.
SIMULATED_MARK = "SIMULATED:"

_STATUSES = ("available", "preview", "rdi")


def wrong_values(system: Mapping[str, Any], needed_type: str = "datacenter") -> list[str]:
    """What the official checker would refuse in fields that are filled in."""
    problems = []
    status, system_type = system.get("status"), system.get("system_type")
    if status and str(status).lower() not in _STATUSES:
        problems.append(f"status is {status!r:.40}, and must be one of {', '.join(_STATUSES)}")
    if system_type and system_type not in (needed_type, "datacenter,edge", "edge,datacenter"):
        problems.append(f"system_type is {system_type!r:.40}, and this benchmark needs {needed_type!r}")
    # The official checker multiplies them, and stops on anything else.
    problems += [
        f"{name} is {system[name]!r:.40}, and must be a whole number"
        for name in ("number_of_nodes", "accelerators_per_node")
        if system.get(name) and not str(system[name]).strip().isdecimal()
    ]
    # Any text there, even "false", makes the official checker ask for the network division's fields.
    if system.get("is_network") not in (None, "") and str(system.get("division")).lower() != "network":
        problems.append("is_network belongs to the network division, so leave it out")
    return problems


def says_retrained(measurements: Mapping[str, Any]) -> bool:
    return str(measurements.get("retraining")).lower().startswith(("y", "true"))


def says_simulated(system: Mapping[str, Any]) -> bool:
    notes = f"{system.get('hw_notes')} {system.get('sw_notes')}"
    return "simulated" in str(system.get("system_name")).lower() or SIMULATED_MARK in notes
