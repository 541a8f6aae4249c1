"""A frozen Hugging Face encoder, shared by every field that names it, which remembers what it has read."""

import functools
import importlib

import torch
from torch import Tensor
from torch.nn import functional

_TEXTS_AT_ONCE = 32
_REMEMBERED_BYTES = 2**29
_MOST_CHARACTERS_IN_A_TOKEN = 100


class Reader:
    def __init__(self, name: str, revision: str | None, max_tokens: int) -> None:
        transformers = importlib.import_module("transformers")
        # A saved model names its encoder, so loading that must not run code either: no scripts, no pickles.
        source = {"revision": revision, "trust_remote_code": False}
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, **source)
        self.encoder = transformers.AutoModel.from_pretrained(name, use_safetensors=True, **source).float().eval()
        self.width: int = self.encoder.config.hidden_size
        self.max_tokens = min(max_tokens, self.tokenizer.model_max_length)
        self._known: dict[str, Tensor] = {}
        self._room = _REMEMBERED_BYTES

    def read(self, texts: list[str], device: torch.device) -> Tensor:
        """`(texts, width)` vectors of unit length: the mean over each text's tokens."""
        texts = [text[: self.max_tokens * _MOST_CHARACTERS_IN_A_TOKEN] for text in texts]
        new = sorted((text for text in dict.fromkeys(texts) if text not in self._known), key=len)
        fresh: dict[str, Tensor] = {}
        for start in range(0, len(new), _TEXTS_AT_ONCE):
            group = new[start : start + _TEXTS_AT_ONCE]
            fresh.update(zip(group, self._encode(group, device), strict=True))
        # When memory is full, the old stay. Epochs go round in a cycle, and would evict each just before its turn.
        if self._room > 0:
            self._known.update(fresh)
            self._room -= sum(len(text) + 4 * self.width + 256 for text in fresh)
        rows = [fresh[text] if text in fresh else self._known[text] for text in texts]
        return torch.stack(rows).to(device) if rows else torch.zeros(0, self.width, device=device)

    @torch.no_grad()
    def _encode(self, texts: list[str], device: torch.device) -> Tensor:
        tokens = self.tokenizer(texts, padding=True, truncation=True, max_length=self.max_tokens, return_tensors="pt")
        with torch.autocast(device.type, enabled=False):
            states = self.encoder.to(device)(**tokens.to(device)).last_hidden_state  # (texts, tokens, width)
        return functional.normalize((states * tokens["attention_mask"][..., None]).sum(1), dim=1).cpu()


reader = functools.cache(Reader)
