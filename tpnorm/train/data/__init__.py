"""From files of text to batches of tokens. Nothing here communicates between ranks."""

from tpnorm.train.data.corpus import Corpus
from tpnorm.train.data.tokenizer import Tokenizer, load_tokenizer

__all__ = ["Corpus", "Tokenizer", "load_tokenizer"]
