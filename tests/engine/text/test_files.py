import pytest

from shoal.engine.errors import SetupError
from shoal.engine.text.files import read_lines, read_text

TEXT = "Un café à 5 €\n\nжизнь 你好 😀\u2028\n"
UNICODE = ("utf-8", "utf-8-sig", *(f"utf-{n}{end}" for n in (16, 32) for end in ("", "-le", "-be")))


@pytest.fixture
def save(tmp_path):
    def save(data):
        (tmp_path / "file").write_bytes(data)
        return tmp_path / "file"

    return save


@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\r\n"])
def test_any_unicode_encoding_and_line_ending_is_read(save, encoding, ending):
    assert read_text(save(TEXT.replace("\n", ending).encode(encoding))) == TEXT


@pytest.mark.parametrize("text", ["", "a", "hi", "é", "你好", "a+b-c ~{x~}", "\x1b[0m"])
def test_short_utf_8_is_never_taken_for_something_else(save, text):
    assert read_text(save(text.encode())) == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_joined_files_lose_their_marks(save, encoding):
    assert read_text(save(TEXT.encode(encoding) * 2)) == TEXT * 2


@pytest.mark.parametrize(("word", "code_page"), [("café", "cp1252"), ("жизнь", "cp1251")])
def test_a_code_page_is_never_guessed_at_and_spoils_no_other_line(save, word, code_page):
    path = save("naïve\n".encode() + word.encode(code_page))
    assert read_lines(path)[0] == "naïve"
    with pytest.raises(SetupError, match=r"file, line 2: .*save the file as UTF-8"):
        read_text(path)


def test_a_file_that_is_cut_short_is_named(save):
    with pytest.raises(SetupError, match="file is cut short"):
        read_text(save("one".encode("utf-16-be")[:-2] + b"\0"))
