"""`backtest`: how a model would have done beside its rivals, had it been trained at earlier times."""

from relflow_tools.backtesting.results import Backtest, Fold
from relflow_tools.backtesting.running import backtest

__all__ = ["Backtest", "Fold", "backtest"]
