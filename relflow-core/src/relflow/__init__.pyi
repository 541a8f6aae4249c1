# For editors and type checkers. At run time, every name is resolved when it is first used.
from typing import Any

from relflow.address import Address as Address
from relflow.arrow.folders import check_plain_folder as check_plain_folder
from relflow.arrow.ragged import RaggedField as RaggedField
from relflow.arrow.summary import Summary as Summary
from relflow.contracts.context import Context as Context
from relflow.contracts.decoder import DecoderBase as DecoderBase
from relflow.contracts.embedder import EmbedderBase as EmbedderBase
from relflow.contracts.exporting import Decoded as Decoded
from relflow.contracts.exporting import Entries as Entries
from relflow.contracts.exporting import ExportBase as ExportBase
from relflow.contracts.exporting import Slots as Slots
from relflow.contracts.exporting import Source as Source
from relflow.contracts.graph import Graph as Graph
from relflow.contracts.graph import Symbol as Symbol
from relflow.contracts.groups import LinearGroup as LinearGroup
from relflow.contracts.groups import TableGroup as TableGroup
from relflow.contracts.labelled import LabelEmbedder as LabelEmbedder
from relflow.contracts.labelled import LabelField as LabelField
from relflow.contracts.layers import through as through
from relflow.contracts.linear import LinearDecoder as LinearDecoder
from relflow.contracts.linear import LinearEmbedder as LinearEmbedder
from relflow.contracts.model import ModelView as ModelView
from relflow.contracts.pointing import Held as Held
from relflow.contracts.pointing import Pointer as Pointer
from relflow.contracts.tensorfield import TensorFieldBase as TensorFieldBase
from relflow.contracts.values import ValueEmbedder as ValueEmbedder
from relflow.contracts.values import ValueField as ValueField
from relflow.errors import DataError as DataError
from relflow.errors import ModelFileError as ModelFileError
from relflow.errors import PluginError as PluginError
from relflow.errors import RelflowError as RelflowError
from relflow.errors import RelflowWarning as RelflowWarning
from relflow.errors import SchemaError as SchemaError
from relflow.errors import TrainingError as TrainingError
from relflow.growth.labels import Labels as Labels
from relflow.growth.ranks import gather as gather
from relflow.growth.table import Table as Table
from relflow.growth.vocabulary import Vocabulary as Vocabulary
from relflow.outputs import replacing as replacing
from relflow.plugins.extension import Extension as Extension
from relflow.plugins.hookspecs import hookimpl as hookimpl
from relflow.plugins.registry import datatype as datatype
from relflow.plugins.registry import datatypes as datatypes
from relflow.plugins.suggestion import Suggestion as Suggestion
from relflow.runtime.data.holdout import Holdout as Holdout
from relflow.runtime.data.steps import postprocess as postprocess
from relflow.runtime.data.steps import preprocess as preprocess
from relflow.runtime.data.steps import run_steps as run_steps
from relflow.runtime.model import Model as Model
from relflow.runtime.storage.header import Header as Header
from relflow.runtime.storage.header import read_header as read_header
from relflow.runtime.training.accelerators import choose_device as choose_device
from relflow.runtime.training.datamodule import ArrowDataModule as ArrowDataModule
from relflow.schema.mask import Mask as Mask
from relflow.schema.nodes import Branch as Branch
from relflow.schema.nodes import RequestBase as RequestBase
from relflow.schema.tree import Schema as Schema
from relflow.structs.packages import Parcel as Parcel
from relflow.structs.packages import Prediction as Prediction
from relflow.structs.packages import TensorInput as TensorInput
from relflow.tokens import Strata as Strata
from relflow.tokens import Tokens as Tokens

Boolean: Any
Category: Any
Cluster: Any
DateParts: Any
Elapsed: Any
Enum: Any
Hash: Any
Number: Any
Quantile: Any
Set: Any
Text: Any
TimeToEvent: Any
Vector: Any

__version__: str

def __getattr__(name: str) -> Any: ...
