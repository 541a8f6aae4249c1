from .run import evaluate as evaluate
