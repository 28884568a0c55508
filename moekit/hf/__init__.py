"""moekit inside Hugging Face transformers, which is the `hf` extra."""

from typing import TYPE_CHECKING

from moekit.io.lazy_imports import lazy_names

if TYPE_CHECKING:
    from moekit.hf.callback import MoECallback as MoECallback
    from moekit.hf.registration import register as register
else:
    __all__, __getattr__, __dir__ = lazy_names(globals())
