"""`--tune-host`: apply a system's `host` section, and put back what was there. The only writer of host settings.

The earlier values are first saved under /run, where they outlive a kill and, like the changes, end with a reboot.
"""

import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from harness.base.console import make_console, print_findings
from harness.base.errors import Fault, InputError, WriteFault
from harness.base.files import read_json_object, write_text
from harness.base.findings import Finding
from harness.preflight.host_controls import Control, by_key, check_tuning, host_root, read_controls, shell_commands

_SAVED = "run/tokenrig/host.json"


class _Tuner:
    def __init__(self) -> None:
        self._lock: ExitStack | None = None

    def apply(self, wanted: Mapping[str, str], gpu_folders: Collection[Path | None]) -> None:
        """What an earlier call set, and this one does not ask for, goes back."""
        actual, saved = read_controls(gpu_folders), _read_saved()
        targets = {control: wanted.get(control.key, saved.get(control.file, now)) for control, now in actual.items()}
        changes = {control: value for control, value in targets.items() if value != actual[control]}
        if not changes and not (saved and os.access(host_root() / _SAVED, os.W_OK)):
            return
        try:
            self._lock = self._lock or _locked()
            before = {control.file: actual[control] for control in changes} | saved
            write_text(host_root() / _SAVED, json.dumps({"format_version": 1, "before": before}))
            for control, value in changes.items():
                _set(control, value)
        except (OSError, WriteFault) as error:
            raise InputError(
                f"--tune-host cannot set this host ({error}). It needs root; in a container, --privileged; and no "
                "virtual machine can cap a clock. Drop a setting with --set host.KEY=null, or have an administrator "
                "run:\n" + "\n".join(shell_commands(changes))
            ) from None

    def restore(self) -> None:
        if self._lock is not None:
            with self._lock:
                _restore()


# There is one host, and one command in a process, however many sessions it opens.
_tuner: _Tuner | None = None


@contextmanager
def tuning_host() -> Iterator[None]:
    """While this lasts, `ready_host` changes settings. However it ends, they are put back."""
    global _tuner
    _tuner = tuner = _Tuner()
    try:
        yield
    finally:
        _tuner = None
        try:
            tuner.restore()
        except Fault as error:  # a finished test keeps its verdict
            print_findings(make_console(stderr=True), [Finding.warning("host-left-tuned", str(error))])


def ready_host(
    wanted: Mapping[str, str], gpu_folders: Collection[Path | None], *, advise: bool
) -> tuple[dict[str, str], list[Finding]]:
    """Call before a test. Gives the settings that it will run under, and how they differ from those wanted."""
    if _tuner is not None:
        _tuner.apply(wanted, gpu_folders)
    actual = read_controls(gpu_folders)
    findings = check_tuning(actual, wanted, advise=advise)
    if _tuner is not None and not wanted:
        findings.append(Finding.warning("tune-host", "--tune-host does nothing: the system has no host section."))
    return by_key(actual), findings


def left_tuned() -> list[Finding]:
    """Offers the values that a killed command saved."""
    if not os.access(host_root() / _SAVED, os.R_OK):
        return []
    try:
        _locked().close()
    except InputError:  # it is still at work
        return []
    except OSError:
        pass
    if not (changes := _to_restore()):
        return []
    values = ", ".join(f"{key} {value}" for key, value in by_key(changes).items())
    message = f"A command with --tune-host left this host tuned. Before, it had {values}."
    return [Finding.warning("host-left-tuned", f"{message} `tokenrig doctor --restore-host` puts that back.")]


def restore_host() -> Finding:
    if not (host_root() / _SAVED).exists():
        return Finding.info("host-restored", "No host settings were saved, so there is nothing to restore.")
    try:
        lock = _locked()
    except OSError:  # without the rights, what follows fails too, and gives the commands
        lock = ExitStack()
    with lock:
        return Finding.info("host-restored", f"Restored: {', '.join(_restore()) or 'nothing had changed'}.")


def _restore() -> list[str]:
    changes, failed = _to_restore(), {}
    for control, value in changes.items():
        try:
            _set(control, value)
        except OSError:
            failed[control] = value
    if failed:
        raise Fault("Cannot restore this host. Have an administrator run:\n" + "\n".join(shell_commands(failed)))
    with suppress(OSError):
        (host_root() / _SAVED).unlink()
    return list(by_key(changes))


def _to_restore() -> dict[Control, str]:
    saved = _read_saved()
    return {
        control: saved[control.file] for control, now in read_controls().items() if saved.get(control.file, now) != now
    }


def _read_saved() -> dict[str, str]:
    path = host_root() / _SAVED
    return dict(read_json_object(path).get("before", {})) if path.exists() else {}


def _set(control: Control, value: str) -> None:
    for file, text in control.writes(value):
        (host_root() / file).write_text(text + "\n")
    if (now := control.read()) != value:
        raise OSError(f"/{control.file} gives {now} after being set to {value}")


def _locked() -> ExitStack:
    from filelock import FileLock, Timeout

    path, stack = (host_root() / _SAVED).with_suffix(".lock"), ExitStack()
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        stack.enter_context(FileLock(path, timeout=0, mode=0o666))  # any user's next command tries it
    except Timeout:
        raise InputError("Another command with --tune-host is at work on this host. Wait for it to end.") from None
    return stack
