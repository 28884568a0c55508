import gc

import numpy as np
import pytest
import torch

from moekit.cli.train import text
from moekit.cli.train.corpus import prepare_corpus
from moekit.io.messages import RunError
from tests.environment import needs


def all_tokens(corpus):
    return np.fromfile(corpus.path, corpus.dtype).tolist()


def write_indexed(prefix, documents, dtype=np.uint16):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for document in documents:
        builder.add_document(torch.tensor(document), [len(document)])
    builder.finalize(f"{prefix}.idx")


def test_bytes_with_an_end_mark_after_each_document(settings, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "aé"}\n{"text": "b"}', encoding="utf-8")
    corpus = prepare_corpus(settings(data=tmp_path / "a.jsonl", seq_length=2), tmp_path)
    assert (all_tokens(corpus), corpus.vocab_size) == ([97, 0xC3, 0xA9, 256, 98, 256], 257)
    assert text.ByteTokenizer().decode(all_tokens(corpus)) == "aé\n\nb\n\n"
    with pytest.raises(RunError, match="has 6 tokens, but --seq-length 3 needs 8"):
        prepare_corpus(settings(data=tmp_path / "a.jsonl", seq_length=3), tmp_path)


def test_a_hugging_face_folder(settings, tmp_path, monkeypatch):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"?": 0, "<end>": 1, "one": 2, "three": 3}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(tmp_path / "words")
    (tmp_path / "a.txt").write_text("one three one two three three one")
    monkeypatch.setattr(text, "PIECE_LENGTH", 8)  # long text goes in pieces, which must not cut a word
    corpus = prepare_corpus(
        settings(data=tmp_path / "a.txt", tokenizer=str(tmp_path / "words"), seq_length=2), tmp_path
    )
    assert (all_tokens(corpus), corpus.vocab_size) == ([2, 3, 2, 0, 3, 3, 2, 1], 4)


@needs("transformers")
def test_a_folder_without_a_tokenizer(tmp_path):
    with pytest.raises(RunError, match="Cannot load --tokenizer"):
        text.load_tokenizer(str(tmp_path))
    with pytest.raises(RunError, match="is not a folder"):
        text.load_tokenizer(str(tmp_path / "missing"))


@pytest.mark.parametrize("name", ["data.v1", "data.v1.bin", "data.v1.idx"])
@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_megatrons_indexed_data(settings, tmp_path, name, dtype):
    write_indexed(tmp_path / "data.v1", [range(600), range(600, 1000)], dtype)
    corpus = prepare_corpus(settings(data=tmp_path / name, seq_length=9), tmp_path)
    assert (all_tokens(corpus), corpus.vocab_size) == (list(range(1000)), 1000)

    training, held_out = corpus.training_batch(5000, seed=0, step=1), corpus.held_out_batch(8)
    assert (training.min(), training.max(), held_out.min(), held_out.max()) == (0, 949, 950, 999)
    assert (np.diff(training) == 1).all()
    assert (training == corpus.training_batch(5000, seed=0, step=1)).all()
    assert (training != corpus.training_batch(5000, seed=0, step=2)).any()


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (".idx", None, r"data\.idx is missing"),
        (".bin", None, r"data\.bin is missing"),
        (".bin", lambda content: b"", r"data\.bin is empty"),
        (".bin", lambda content: content[:-2], "has 598 bytes, but its index describes 600"),
        (".idx", lambda content: content[:-9], "not a whole Megatron index"),
        (".idx", lambda content: b"something else", "not a whole Megatron index"),
    ],
)
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_damaged_indexed_data(settings, tmp_path, suffix, damage, message):
    write_indexed(tmp_path / "data", [range(300)])
    path = tmp_path / f"data{suffix}"
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(RunError, match=message):
        prepare_corpus(settings(data=tmp_path / "data"), tmp_path)
    gc.collect()  # a half-opened dataset must not print a traceback as it goes


def test_ids_outside_the_vocabulary(settings, tmp_path):
    write_indexed(tmp_path / "data", [range(300)])
    with pytest.raises(RunError, match="token id 299, outside the vocabulary of 280"):
        prepare_corpus(settings(data=tmp_path / "data", vocab_size=280), tmp_path)
