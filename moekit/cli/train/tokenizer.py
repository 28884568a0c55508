"""Text to token ids and back: bytes, or a Hugging Face tokenizer."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from moekit.io.messages import RunError, quietly

PIECE_LENGTH = 2**18  # characters per call to a Hugging Face tokenizer, which needs far more memory than the text


class ByteTokenizer:
    """UTF-8 bytes, and one more id for the end of a document."""

    vocab_size = 257
    end_id = 256

    def encode(self, document: str) -> Iterator[np.ndarray]:
        """The document's ids and then its end mark, in pieces."""
        yield np.frombuffer(document.encode(), dtype=np.uint8)
        yield np.array([self.end_id])

    def decode(self, ids: list[int]) -> str:
        return b"".join(bytes([i]) if i < self.end_id else b"\n\n" for i in ids).decode(errors="replace")


class HuggingFaceTokenizer:
    def __init__(self, name: str) -> None:
        if name.startswith((".", "/", "~")) and not Path(name).is_dir():
            raise RunError(f"--tokenizer {name} is not a folder.")
        with quietly():
            try:
                from transformers import AutoTokenizer
            except ImportError:
                raise RunError("--tokenizer needs transformers. In moekit's folder: pip install '.[hf]'") from None
            try:
                self._inner = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            except Exception as error:  # the hub, the file formats and the converters each have their own
                reason = str(error).strip().partition("\n")[0]
                raise RunError(f"Cannot load --tokenizer {name}: {reason}") from None
        self.vocab_size = max(self._inner.get_vocab().values(), default=0) + 1
        if self.vocab_size <= len(self._inner.all_special_ids):
            raise RunError(f"Cannot load --tokenizer {name}: it has no vocabulary.")
        ends = (self._inner.eos_token_id, self._inner.sep_token_id)
        self._end = [i for i in ends if i is not None][:1]
        self.end_id = next(iter(self._end), None)

    def encode(self, document: str) -> Iterator[np.ndarray]:
        """The document's ids and then its end mark, if the tokenizer has one, in pieces."""
        start = 0
        while start < len(document):
            end = start + PIECE_LENGTH
            if end < len(document) and (space := document.rfind(" ", start + 1, end)) > 0:
                end = space  # between words, where tokenizers split anyway
            # A document that mentions "<|endoftext|>" means those characters.
            piece = document[start:end]
            yield np.array(
                self._inner.encode(piece, add_special_tokens=False, split_special_tokens=True, verbose=False)
            )
            start = end
        yield np.array(self._end)

    def decode(self, ids: list[int]) -> str:
        return self._inner.decode([i for i in ids if i < self.vocab_size])

    def save(self, folder: Path) -> None:
        self._inner.save_pretrained(folder)


Tokenizer = ByteTokenizer | HuggingFaceTokenizer


def load_tokenizer(name: str | None) -> Tokenizer:
    return ByteTokenizer() if name is None else HuggingFaceTokenizer(name)
