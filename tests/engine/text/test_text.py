"""Incremental detokenizing and stop matching, against doing the same on the whole text."""

import random

import pytest
import re2
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from shoal.engine.text.detokenizer import Detokenizer, TokenDecoder
from shoal.engine.text.stop_pattern import StopPattern
from shoal.engine.text.stopping import StopMatcher
from tests.hub_models import GPT2
from tests.models import byte_tokenizer


def llama2_style():
    """SentencePiece's leading spaces, with bytes for the characters that it lacks."""
    pieces = ["<unk>", "▁", "a", "b", "▁a", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>")


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def vocabulary(request):
    byte_level = request.param == "byte-level"
    return TokenDecoder(AutoTokenizer.from_pretrained(GPT2) if byte_level else llama2_style())


texts = st.text("ab  é日本😀🧑\n.", min_size=1, max_size=20)


@given(prompt=texts, text=texts)
def test_pieces_join_to_what_follows_the_prompt(vocabulary, prompt, text):
    token_ids = vocabulary.tokenizer(prompt + text).input_ids
    for cut in range(len(token_ids)):
        if "�" not in (before := vocabulary.decode(token_ids[:cut])):
            detokenizer = Detokenizer(vocabulary, token_ids[:cut])
            pieces = [detokenizer.push(token_id) for token_id in token_ids[cut:]]
            assert before + "".join(pieces) == prompt + text
            assert detokenizer.flush() == ""


@pytest.mark.parametrize("seed", range(5))
def test_texts_that_are_remembered_are_those_that_decoding_gives(vocabulary, seed):
    forgetful, rng = TokenDecoder(vocabulary.tokenizer), random.Random(seed)
    forgetful.is_context_free = False
    common = vocabulary.tokenizer("a b  é日😀\n.ab").input_ids
    token_ids = rng.choices([*common, *vocabulary.special_ids, 10**5], k=400)
    ours, theirs = Detokenizer(vocabulary, []), Detokenizer(forgetful, [])
    for token_id in token_ids:
        assert (ours.push(token_id), ours.flush()) == (theirs.push(token_id), theirs.flush())
    assert vocabulary.known_texts
    assert not forgetful.known_texts


def test_half_a_character_is_held_until_the_end(vocabulary):
    detokenizer = Detokenizer(vocabulary, [])
    token_ids = vocabulary.tokenizer("a🧑").input_ids[:-1]
    assert "".join(map(detokenizer.push, token_ids)) == "a"
    assert set(detokenizer.flush()) == {"�"}


@given(
    pieces=st.lists(st.text("abc", max_size=4), max_size=12),
    stops=st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=3),
    include=st.booleans(),
)
def test_no_part_of_a_stop_string_is_sent_and_nothing_else_is_lost(pieces, stops, include):
    matcher, seen, sent = StopMatcher(stops, include=include), "", ""
    for piece in pieces:
        seen += piece
        sent += matcher.push(piece)
        if found := [(seen.index(stop), len(stop)) for stop in stops if stop in seen]:
            start, length = min(found)
            assert sent == seen[: start + length * include]
            assert seen[start:].startswith(matcher.matched)
            return
        assert matcher.matched is None
        assert any(stop.startswith(seen[len(sent) :]) for stop in stops), "it holds back too much"
    assert sent + matcher.flush() == seen


def test_a_pattern_stops_after_its_match():
    matcher = StopMatcher([], StopPattern(r"\d{3}-\d"))
    assert [matcher.push(piece) for piece in ("é 12", "3", "-45")] == ["é 12", "3", "-4"]
    assert matcher.matched == "123-4"


def test_a_pattern_that_makes_other_engines_backtrack_returns():
    matcher = StopMatcher([], StopPattern("(a+)+b"))
    assert matcher.push("a" * 100_000) == "a" * 100_000


@pytest.mark.parametrize("count", range(60, 68))
def test_bytes_that_never_become_a_character_are_not_held_for_ever(count):
    tokenizer = byte_tokenizer()
    emoji = tokenizer("😀").input_ids
    token_ids = emoji[1:2] * count + emoji * 2 + emoji[:1] * 200
    detokenizer = Detokenizer(TokenDecoder(tokenizer), [])
    text, held = "".join(map(detokenizer.push, token_ids)), detokenizer.flush()
    assert text + held == tokenizer.decode(token_ids)
    assert len(held) <= 64


@pytest.mark.parametrize("seed", range(40))
def test_a_pattern_stops_where_a_search_of_the_whole_text_would(seed):
    dice = random.Random(seed)
    pattern = dice.choice([r"^a.*é", r"é{3}b?", r"a[^a]{40,}a", r"(?s)b\n.*\né", r"\bab\b", "ba$"])
    matcher, text = StopMatcher([], StopPattern(pattern)), ""
    for _ in range(300):
        piece = "".join(dice.choices("ab é\n", [1, 3, 3, 3, 1], k=dice.choice([1, 2, 3, 70])))
        sent, found = matcher.push(piece), re2.search(pattern, text + piece)
        assert matcher.matched == (found and found.group())
        if found:
            assert text + sent == (text + piece)[: max(found.end(), len(text))]
            return
        text += piece
