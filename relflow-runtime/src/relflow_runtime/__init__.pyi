from .model import Model as Model
from .splits.holdout import Holdout as Holdout
from .storage.header import Header as Header
from .storage.header import read_header as read_header
from .training.accelerators import choose_device as choose_device
from .training.datamodule import ArrowDataModule as ArrowDataModule
