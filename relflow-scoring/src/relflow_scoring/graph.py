"""The ONNX graph, run by onnxruntime on the CPU."""

import ctypes
import hashlib
import os
import weakref
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from relflow_scoring.errors import ModelFileError

# onnxruntime reads this as it is imported, and would otherwise upload telemetry.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

Arrays = dict[str, NDArray[Any]]

_ONLY_FATAL = 4
#: From format 2 on, a file ends with this start of an entry of metadata, and then the SHA-256 of all before the entry.
_CHECKSUM, _DIGITS = b"\x72\x52\x0a\x0erelflow_sha256\x12\x40", 64

#: The graphs whose sessions have threads of their own.
_THREADED: "weakref.WeakSet[Graph]" = weakref.WeakSet()


class Graph:
    """One session, which any number of threads may run at once."""

    def __init__(self, content: bytes, threads: int, title: str) -> None:
        self.title, self._content, self._threads = title, content, threads
        end = len(content) - len(_CHECKSUM) - _DIGITS
        #: Whether the file has a checksum. The manifest says whether it must.
        self.checked = end > 0 and content.startswith(_CHECKSUM, end)
        if self.checked and hashlib.sha256(memoryview(content)[:end]).hexdigest().encode() != content[-_DIGITS:]:
            raise ModelFileError(f"{title} is damaged: it does not match its checksum. Copy or export the model again.")
        # This variable outranks `read_config_from_model`, and would let the file replace the options below.
        if os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1" and b"ort_config" in content:
            raise ModelFileError(f"{title} could set onnxruntime's options. Unset ORT_LOAD_CONFIG_FROM_MODEL.")
        try:
            self._session: Any = self._opened()
            self.metadata: Mapping[str, str] = self._session.get_modelmeta().custom_metadata_map
            self.inputs = {each.name for each in self._session.get_inputs()}
            #: The inputs that have a value in the file, and so may be left out.
            self.optional = {each.name for each in self._session.get_overridable_initializers()}
            self.outputs = [each.name for each in self._session.get_outputs()]
        except Exception as error:  # onnxruntime's errors have no narrower base.
            raise ModelFileError(
                f"{title} is not an ONNX file that can be run ({error!s:.300}). Write one with `relflow export`."
            ) from error
        if threads > 1:
            _THREADED.add(self)

    def _opened(self) -> Any:
        options = onnxruntime.SessionOptions()
        # On retail, the higher levels load in 28 ms instead of 18, and run no faster.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.intra_op_num_threads, options.inter_op_num_threads = self._threads, 1
        options.log_severity_level = _ONLY_FATAL
        # A plan is kept for each set of shapes, and lists make nearly every run's different.
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.load_model_format", "ONNX")
        # Without a folder, external data is looked for in the working one. Nothing lies beneath the null device.
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
        return onnxruntime.InferenceSession(
            self._content, options, ["CPUExecutionProvider"], read_config_from_model=False, enable_fallback=False
        )

    def run(self, inputs: Arrays) -> Arrays:
        if not self.inputs.issuperset(inputs):
            inputs = {name: array for name, array in inputs.items() if name in self.inputs or name in self.optional}
        try:
            if self._session is None:
                self._session = self._opened()
            return dict(zip(self.outputs, self._session.run(self.outputs, inputs), strict=True))
        except Exception as error:
            raise ModelFileError(
                f"{self.title} failed to run ({error!s:.300}). If memory did not run out, export the model again."
            ) from error


def _abandon_sessions() -> None:
    """A forked child lacks a session's threads, and freeing the session would wait for them for ever."""
    for graph in _THREADED:
        # A reference that nothing owns outlasts even the interpreter's shutdown.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(graph._session))
        graph._session = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_sessions)
