"""The process that holds the model. If memory runs out it dies alone, and the supervisor says why."""

import contextlib
import gc
import importlib
import os
import resource
import sys
import traceback
from pathlib import Path

import msgspec

from harness.base.errors import InputError, TokenrigError, first_line
from harness.base.files import replacing
from harness.base.folders import replacing_folder
from harness.engines import onnx_model
from quantize import audit
from quantize.extension_lock import compiling
from quantize.messages import Predictions, QuantizeSpec, Status
from quantize.recipe import Recipe
from quantize.workspace import Workspace


class Worker:
    def __init__(self, spec: QuantizeSpec) -> None:
        self._spec = spec
        self._recipe = Recipe.model_validate(spec.recipe)
        self._workspace = Workspace(Path(spec.work_folder))
        self._status = Status("")

    def work(self) -> int:
        """Does the stages that are still to do, and returns the exit status."""
        try:
            self._report(Status("Importing Quark"))
            with compiling(self._workspace.folder):
                importlib.import_module("quark.torch.kernel")
            if not self._workspace.checkpoint.exists():
                self._quantize()
                _release_memory()
            if not self._workspace.quantized_predictions.exists():
                self._audit()
                _release_memory()
            for provider in self._recipe.onnx:
                if not (folder := onnx_model.folder_in(self._workspace.checkpoint, provider)).exists():
                    self._report(Status(f"Converting for ONNX Runtime ({provider})"))
                    onnx_model.convert(self._workspace.checkpoint, folder, provider, self._spec.trust_remote_code)
            self._report(Status(self._status.stage, finished=True))
        except Exception as error:
            traceback.print_exc()
            cause = str(error) if isinstance(error, TokenrigError) else f"{type(error).__name__}: {first_line(error)}."
            with contextlib.suppress(TokenrigError):  # the disk may be full
                self._report(Status(self._status.stage, failure=cause, bad_input=isinstance(error, InputError)))
            return 1
        return 0

    def _quantize(self) -> None:
        spec = self._spec
        self._report(Status("Loading the source model"))
        from quantize import quark_model

        model = quark_model.load_source(Path(spec.source), spec.placement, spec.trust_remote_code)
        predictions = self._predict(model, "Scoring the source model")
        if None in predictions.log_probabilities:
            raise InputError(f"The logits of {spec.source} are not finite before quantizing: its weights are damaged.")
        stage = "Calibrating" if spec.calibration else "Rounding the weights"
        self._report(Status(stage))
        model = quark_model.calibrate(
            model, self._recipe, spec.calibration, lambda *progress: self._report(Status(stage, *progress))
        )
        self._report(Status("Exporting"))
        with replacing_folder(self._workspace.checkpoint) as folder:
            quark_model.export(model, Path(spec.source), folder, spec.source_dtype, self._recipe)
            _save(self._workspace.source_predictions, predictions)

    def _audit(self) -> None:
        self._report(Status("Loading the checkpoint"))
        from quantize import quark_model

        model = quark_model.load_exported(
            self._workspace.checkpoint, self._spec.placement, self._spec.trust_remote_code
        )
        _save(self._workspace.quantized_predictions, self._predict(model, "Auditing the checkpoint"))

    def _predict(self, model: object, stage: str) -> Predictions:
        passages = self._spec.passages
        return audit.predict(model, passages, lambda done: self._report(Status(stage, done, len(passages), "rows")))

    def _report(self, status: Status) -> None:
        if status != self._status:
            self._status = status
            with replacing(self._workspace.status) as partial:
                partial.write_bytes(msgspec.json.encode(status))


def _save(path: Path, predictions: Predictions) -> None:
    import torch

    host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    gpu_bytes = sum(torch.cuda.max_memory_allocated(index) for index in range(torch.cuda.device_count()))
    with replacing(path) as partial:
        partial.write_bytes(
            msgspec.json.encode(msgspec.structs.replace(predictions, peak_memory_bytes=host_bytes + gpu_bytes))
        )


def _release_memory() -> None:
    import torch

    gc.collect()
    torch.cuda.empty_cache()


if __name__ == "__main__":
    os._exit(Worker(msgspec.msgpack.decode(sys.stdin.buffer.read(), type=QuantizeSpec)).work())
