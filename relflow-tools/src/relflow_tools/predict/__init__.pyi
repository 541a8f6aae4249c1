from .frames import predict_frame as predict_frame
from .run import predict as predict
