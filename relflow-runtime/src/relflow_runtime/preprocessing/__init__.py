"""What the runtime keeps of preprocess steps: which ones a model was fitted with, and where their rows came from."""
