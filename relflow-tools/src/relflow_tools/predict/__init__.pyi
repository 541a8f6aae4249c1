from .run import predict as predict
from .run import predict_frame as predict_frame
