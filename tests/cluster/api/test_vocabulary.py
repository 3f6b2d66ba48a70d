import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from shoal.cluster.api.openai.offsets import spell_out, starts_in
from shoal.cluster.api.vocabulary import Vocabulary
from tests.models import byte_tokenizer


def sentencepiece_tokenizer():
    """Built like Llama 2's: spaces are "▁", and unknown characters fall back to bytes."""
    pieces = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.mark.parametrize(("make", "lead"), [(byte_tokenizer, ""), (sentencepiece_tokenizer, " ")])
def test_the_bytes_of_tokens_join_up_to_their_text(make, lead):
    vocabulary, text = Vocabulary(make(), 300), "a a\né 漢🙂</s>"
    ids = vocabulary.encode(text, add_special_tokens=False)
    assert b"".join(map(vocabulary.token_bytes, ids)).decode() == lead + text
    assert vocabulary.token_text(299) == "token_id:299"


def test_offsets_skip_the_space_that_a_tokenizer_adds():
    vocabulary = Vocabulary(sentencepiece_tokenizer(), 259)
    ids = vocabulary.encode("a a a", add_special_tokens=False)
    assert starts_in(vocabulary, "a a a", ids, special=False) == [0, 1, 3]
    assert spell_out(vocabulary, ids) == ("a a a", [0, 1, 3])
