"""The ONNX graph, run by onnxruntime on the CPU."""

import os
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from relflow_scoring.errors import ModelFileError

# onnxruntime reads this as it is imported, and would otherwise upload telemetry.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

Arrays = dict[str, NDArray[Any]]

_ONLY_FATAL = 4


class Graph:
    """One session, which any number of threads may run at once."""

    def __init__(self, content: bytes, threads: int, title: str) -> None:
        # This variable outranks `read_config_from_model`, and would let the file replace the options below.
        if os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1" and b"ort_config" in content:
            raise ModelFileError(f"{title} could set onnxruntime's options. Unset ORT_LOAD_CONFIG_FROM_MODEL.")
        options = onnxruntime.SessionOptions()
        # On retail, the higher levels load in 28 ms instead of 18, and run no faster.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
        options.log_severity_level = _ONLY_FATAL
        # A plan is kept for each set of shapes, and lists make nearly every run's different.
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.load_model_format", "ONNX")
        # Without a folder, external data is looked for in the working one. Nothing lies beneath the null device.
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
        self.title = title
        try:
            self._session = onnxruntime.InferenceSession(
                content, options, ["CPUExecutionProvider"], read_config_from_model=False, enable_fallback=False
            )
            self.metadata: Mapping[str, str] = self._session.get_modelmeta().custom_metadata_map
            self.inputs = {each.name for each in self._session.get_inputs()}
            self.outputs = [each.name for each in self._session.get_outputs()]
        except Exception as error:  # onnxruntime's errors have no narrower base.
            raise ModelFileError(
                f"{title} is not an ONNX file that can be run ({error!s:.300}). Write one with `relflow export`."
            ) from error

    def run(self, inputs: Arrays) -> Arrays:
        if not self.inputs.issuperset(inputs):
            inputs = {name: array for name, array in inputs.items() if name in self.inputs}
        try:
            return dict(zip(self.outputs, self._session.run(self.outputs, inputs), strict=True))
        except Exception as error:
            raise ModelFileError(
                f"{self.title} failed to run ({error!s:.300}). If memory did not run out, export the model again."
            ) from error
