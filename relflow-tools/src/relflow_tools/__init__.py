"""From flat files to a served model. Names load when they are first used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from relflow_tools.backtesting import backtest
    from relflow_tools.dialect import Dialect
    from relflow_tools.estimators import RelflowClassifier, RelflowRegressor
    from relflow_tools.evaluating import evaluate
    from relflow_tools.explaining import explain
    from relflow_tools.exporting import export
    from relflow_tools.fitting import fit
    from relflow_tools.frames import predict_frame
    from relflow_tools.inferring import infer, load_schema
    from relflow_tools.inspecting import inspect
    from relflow_tools.live import score
    from relflow_tools.monitoring import monitor
    from relflow_tools.nesting import nest
    from relflow_tools.reading import read_table
    from relflow_tools.reporting import report
    from relflow_tools.scoring import predict
    from relflow_tools.serving import Limits, create_app, serve

__all__ = [
    "Dialect",
    "Limits",
    "RelflowClassifier",
    "RelflowRegressor",
    "backtest",
    "create_app",
    "evaluate",
    "explain",
    "export",
    "fit",
    "infer",
    "inspect",
    "load_schema",
    "monitor",
    "nest",
    "predict",
    "predict_frame",
    "read_table",
    "report",
    "score",
    "serve",
]
_MODULES = {
    "Dialect": "dialect",
    "Limits": "serving",
    "RelflowClassifier": "estimators",
    "RelflowRegressor": "estimators",
    "backtest": "backtesting",
    "create_app": "serving",
    "evaluate": "evaluating",
    "explain": "explaining",
    "export": "exporting",
    "fit": "fitting",
    "infer": "inferring",
    "inspect": "inspecting",
    "load_schema": "inferring",
    "monitor": "monitoring",
    "nest": "nesting",
    "predict": "scoring",
    "predict_frame": "frames",
    "read_table": "reading",
    "report": "reporting",
    "score": "live",
    "serve": "serving",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
