"""The tokens of a run: one flat file on disk, of which the end is held out."""

import hashlib
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from moekit.cli.train.settings import MAX_VOCAB_SIZE, Settings
from moekit.cli.train.text import ByteTokenizer, load_tokenizer, read_documents, stdlib_documents
from moekit.io.messages import RunError, quietly

HELD_OUT_SHARE = 0.05
MAX_SCANNED_TOKENS = 2**28  # to find the vocabulary size of a .bin file
HASHED_BLOCK_BYTES = 2**20
MAX_HASHED_BLOCKS = 2**12


@dataclass(frozen=True)
class Corpus:
    name: str
    path: Path
    dtype: np.dtype
    size: int
    vocab_size: int
    from_text: bool
    window: int  # tokens per sequence, and one more for the last label

    @property
    def split(self) -> int:
        return self.size - max(int(self.size * HELD_OUT_SHARE), self.window)

    def training_batch(self, count: int, seed: int, step: int) -> np.ndarray:
        """[count, window], a function of the seed and the step alone, so every layout trains on the same."""
        return self._windows(np.random.default_rng([seed, step]).integers(self.split - self.window + 1, size=count))

    def held_out_batch(self, count: int) -> np.ndarray:
        """[count, window], spread evenly over the held-out tokens."""
        return self._windows(np.linspace(self.split, self.size - self.window, count).astype(np.int64))

    @cached_property
    def sha256(self) -> str:
        """Of all the tokens, or in a file too large to read at every start, of blocks spread evenly over it."""
        nbytes = self.size * self.dtype.itemsize
        blocks = -(-nbytes // HASHED_BLOCK_BYTES)
        digest = hashlib.sha256()
        with self.path.open("rb") as file:
            for block in np.linspace(0, blocks - 1, min(blocks, MAX_HASHED_BLOCKS)).round():
                file.seek(int(block) * HASHED_BLOCK_BYTES)
                digest.update(file.read(HASHED_BLOCK_BYTES))
        return digest.hexdigest()

    def sampled_fingerprint(self) -> tuple[int, int, int]:
        """All that the run folders of moekit 0.1.0 know of their data."""
        sample = self._mapped()[:: max(self.size // 4096, 1)]
        return self.size, self.vocab_size, zlib.crc32(sample.tobytes())

    @cached_property
    def _tokens(self) -> np.ndarray:
        """Only for the ranks: a job is pickled on its way to them, and would take a copy of every token along."""
        return self._mapped()

    def _mapped(self) -> np.ndarray:
        return np.memmap(self.path, self.dtype, mode="r", shape=(self.size,))

    def _windows(self, starts: np.ndarray) -> np.ndarray:
        windows = np.asarray(self._tokens[starts[:, None] + np.arange(self.window)], dtype=np.int64)
        _check_ids(windows, self.vocab_size, self.name)
        return windows


def prepare_corpus(settings: Settings, scratch: Path) -> Corpus:
    """Open a .bin/.idx pair where it is, or tokenize text into the folder `scratch`."""
    prefix = settings.data and _indexed_prefix(settings.data)
    corpus = _open_indexed(prefix, settings) if prefix else _tokenize(settings, scratch / "tokens.bin")
    if corpus.size < 2 * corpus.window:
        raise RunError(
            f"{corpus.name} has {corpus.size} tokens, but --seq-length {settings.seq_length} needs "
            f"{2 * corpus.window}: one sequence to train on and one to hold out."
        )
    return corpus


def _tokenize(settings: Settings, path: Path) -> Corpus:
    if settings.data is None:
        name = "Python's documentation strings"
        documents = list(stdlib_documents())
    else:
        name = str(settings.data)
        documents = read_documents(settings.data, settings.text_key, settings.encoding)
    tokenizer = load_tokenizer(settings.tokenizer)
    vocab_size = settings.vocab_size or tokenizer.vocab_size
    if vocab_size < tokenizer.vocab_size:
        raise RunError(f"--vocab-size {vocab_size} is less than the tokenizer's {tokenizer.vocab_size}.")
    dtype = np.dtype(np.uint16 if vocab_size <= 2**16 else np.int32)
    with path.open("wb") as file:
        for document in documents:
            file.writelines(piece.astype(dtype).tobytes() for piece in tokenizer.encode(document))
    return Corpus(name, path, dtype, path.stat().st_size // dtype.itemsize, vocab_size, True, settings.seq_length + 1)


def _indexed_prefix(data: Path) -> str | None:
    """Megatron names a pair by the part before the suffix. The name of either file serves too."""
    if data.suffix in (".bin", ".idx"):
        return str(data.with_suffix(""))
    is_prefix = not data.is_file() and any(Path(f"{data}{suffix}").exists() for suffix in (".bin", ".idx"))
    return str(data) if is_prefix else None


def _open_indexed(prefix: str, settings: Settings) -> Corpus:
    tokens_path = Path(f"{prefix}.bin")
    index_path = Path(f"{prefix}.idx")
    for path in (tokens_path, index_path):
        if not path.is_file():
            raise RunError(f"{path} is missing. Binary data must be a Megatron .bin/.idx pair.")
    if not tokens_path.stat().st_size:
        raise RunError(f"{tokens_path} is empty.")
    with quietly():
        from megatron.core.datasets.indexed_dataset import IndexedDataset

    class Dataset(IndexedDataset):
        def __del__(self) -> None:
            """Megatron's prints a traceback if opening failed."""

    try:
        dataset = Dataset(prefix, mmap=False)
        dtype = np.dtype(dataset.index.dtype)
        size = int(dataset.sequence_lengths.sum(dtype=np.int64))
    except Exception as error:  # Megatron reports a bad index by whatever it first trips on
        raise RunError(f"{index_path} is not a whole Megatron index ({error}).") from None
    if dtype.kind not in "iu":
        raise RunError(f"{index_path} says that the data is {dtype}, not token ids.")
    if tokens_path.stat().st_size != size * dtype.itemsize:
        raise RunError(
            f"{tokens_path} has {tokens_path.stat().st_size} bytes, but its index describes "
            f"{size * dtype.itemsize}. One of the two is cut short or belongs to other data."
        )

    vocab_size = settings.vocab_size or (settings.tokenizer and load_tokenizer(settings.tokenizer).vocab_size)
    if not vocab_size and size > MAX_SCANNED_TOKENS:
        raise RunError(f"{tokens_path} is too large to scan for its vocabulary. Pass --tokenizer or --vocab-size.")
    opening = np.memmap(tokens_path, dtype, mode="r")[:MAX_SCANNED_TOKENS]
    vocab_size = vocab_size or min(max(int(opening.max()) + 1, ByteTokenizer.vocab_size), MAX_VOCAB_SIZE)
    _check_ids(opening, vocab_size, str(tokens_path))
    return Corpus(str(tokens_path), tokens_path, dtype, size, vocab_size, False, settings.seq_length + 1)


def _check_ids(ids: np.ndarray, vocab_size: int, name: str) -> None:
    for extreme in (int(ids.min()), int(ids.max())):
        if not 0 <= extreme < vocab_size:
            raise RunError(
                f"{name} holds the token id {extreme}, outside the vocabulary of {vocab_size}. "
                "Check --tokenizer and --vocab-size."
            )
