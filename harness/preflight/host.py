"""Host settings that cost speed, and room on the disk. The remedies are printed, never applied."""

from collections import Counter
from pathlib import Path

from harness.base.findings import Finding
from harness.base.folders import format_bytes, free_bytes

# An accuracy log of 24,576 answers is about 60 MB, and a submission keeps several; vLLM's compile cache takes more.
_NEEDED_DISK_BYTES = 200_000_000
_ADVISED_DISK_BYTES = 5_000_000_000


def check_disk(folder: Path) -> list[Finding]:
    free = free_bytes(folder)
    if free >= _ADVISED_DISK_BYTES:
        return []
    message = (
        f"The disk of {folder.absolute()} has {format_bytes(free)} free. A full run's logs need up to "
        f"{format_bytes(_NEEDED_DISK_BYTES)}, and {format_bytes(_ADVISED_DISK_BYTES)} is advised for a submission. "
        "Make room, or choose another --out."
    )
    return [Finding("disk", "error" if free < _NEEDED_DISK_BYTES else "warning", message)]


def check_tuning(root: Path = Path("/")) -> list[Finding]:
    """A virtual machine shows neither setting, and then there is nothing to say."""
    findings = []
    governors = Counter(map(_read, root.glob("sys/devices/system/cpu/cpu[0-9]*/cpufreq/scaling_governor")))
    if slow := {name: count for name, count in governors.items() if name not in ("performance", None)}:
        message = (
            f"The CPU governor is {' or '.join(map(str, slow))} on {sum(slow.values())} of {governors.total()} CPUs, "
            "which delays each engine step. On the host, run: sudo cpupower frequency-set --governor performance"
        )
        findings.append(Finding.warning("cpu-governor", message))
    if _read(root / "proc/sys/kernel/numa_balancing") not in ("0", None):
        message = (
            "Automatic NUMA balancing is on, so the kernel moves pages and stalls the engines meanwhile. "
            "On the host, run: sudo sysctl kernel.numa_balancing=0"
        )
        findings.append(Finding.warning("numa-balancing", message))
    return findings


def _read(path: Path) -> str | None:
    try:
        return path.read_text().strip()
    except OSError:
        return None
