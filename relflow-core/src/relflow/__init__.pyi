# For editors and type checkers. At run time, every name is resolved when it is first used.
from typing import Any

from relflow import signals as signals
from relflow.address import Address as Address
from relflow.arrow.ragged import RaggedField as RaggedField
from relflow.arrow.summary import Summary as Summary
from relflow.datatype.decoder import DecoderBase as DecoderBase
from relflow.datatype.embedder import EmbedderBase as EmbedderBase
from relflow.datatype.export import Decoded as Decoded
from relflow.datatype.export import Entries as Entries
from relflow.datatype.export import ExportBase as ExportBase
from relflow.datatype.export import Slots as Slots
from relflow.datatype.export import Source as Source
from relflow.datatype.export import through as through
from relflow.datatype.graph import Graph as Graph
from relflow.datatype.graph import Symbol as Symbol
from relflow.datatype.groups import LinearGroup as LinearGroup
from relflow.datatype.groups import TableGroup as TableGroup
from relflow.datatype.labels import LabelEmbedder as LabelEmbedder
from relflow.datatype.labels import LabelField as LabelField
from relflow.datatype.labels import TableEmbedder as TableEmbedder
from relflow.datatype.metric import Metric as Metric
from relflow.datatype.model_view import ModelView as ModelView
from relflow.datatype.pointer import Held as Held
from relflow.datatype.pointer import Pointer as Pointer
from relflow.datatype.simple import LinearDecoder as LinearDecoder
from relflow.datatype.simple import LinearEmbedder as LinearEmbedder
from relflow.datatype.simple import ValueEmbedder as ValueEmbedder
from relflow.datatype.simple import ValueField as ValueField
from relflow.datatype.tensorfield import Context as Context
from relflow.datatype.tensorfield import TensorFieldBase as TensorFieldBase
from relflow.errors import DataError as DataError
from relflow.errors import ModelFileError as ModelFileError
from relflow.errors import PluginError as PluginError
from relflow.errors import RelflowError as RelflowError
from relflow.errors import RelflowWarning as RelflowWarning
from relflow.errors import SchemaError as SchemaError
from relflow.errors import TrainingError as TrainingError
from relflow.files import replacing as replacing
from relflow.growth.labels import Labels as Labels
from relflow.growth.ranks import gather as gather
from relflow.growth.table import Table as Table
from relflow.growth.vocabulary import Vocabulary as Vocabulary
from relflow.plugins.advice import Role as Role
from relflow.plugins.advice import Suggestion as Suggestion
from relflow.plugins.extension import Extension as Extension
from relflow.plugins.hookspecs import hookimpl as hookimpl
from relflow.plugins.registry import datatype as datatype
from relflow.plugins.registry import datatypes as datatypes
from relflow.schema.mask import Mask as Mask
from relflow.schema.nodes import Branch as Branch
from relflow.schema.nodes import RequestBase as RequestBase
from relflow.schema.tree import Schema as Schema
from relflow.structs.packages import Parcel as Parcel
from relflow.structs.packages import Prediction as Prediction
from relflow.structs.packages import TensorInput as TensorInput
from relflow.tokens import Strata as Strata
from relflow.tokens import Tokens as Tokens
from relflow_data.steps import postprocess as postprocess
from relflow_data.steps import preprocess as preprocess
from relflow_data.steps import run_steps as run_steps
from relflow_runtime import ArrowDataModule as ArrowDataModule
from relflow_runtime import Header as Header
from relflow_runtime import Holdout as Holdout
from relflow_runtime import Model as Model
from relflow_runtime import choose_device as choose_device
from relflow_runtime import read_header as read_header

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
