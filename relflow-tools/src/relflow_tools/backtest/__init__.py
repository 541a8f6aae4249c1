"""`backtest`: how a model would have done beside its rivals, had it been trained at earlier times."""

from relflow_tools.backtest.results import Backtest, Fold
from relflow_tools.backtest.run import backtest

__all__ = ["Backtest", "Fold", "backtest"]
