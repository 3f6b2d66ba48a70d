import json

import pytest

from shoal.cluster.api.model import ServedModel
from shoal.cluster.config.model import Config
from shoal.engine.errors import SetupError
from tests import tokenizer_files as forms
from tests.models import CHAT_TEMPLATE
from tests.worker.loading.edits import open_folder

HELLO = [{"role": "user", "content": "Héllo"}]
LOADERS = {
    "worker": lambda folder: open_folder(folder).tokenizer,
    "gateway": lambda folder: ServedModel.load(Config(model=str(folder))).vocabulary.tokenizer,
}


@pytest.fixture(params=LOADERS)
def load(request):
    return LOADERS[request.param]


@pytest.mark.parametrize("form", ["sentencepiece", "vocab_and_merges", "tiktoken", "tekken"])
def test_each_form_keeps_text_and_joins_letters(folder, load, form):
    forms.remove_tokenizer(folder)
    getattr(forms, f"write_{form}")(folder)
    tokenizer, text = load(folder), "the fox, à la marée 🐟"
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert tokenizer.decode(ids) == text
    assert len(ids) < len(text.encode())
    assert tokenizer.eos_token == "</s>"


@pytest.mark.parametrize("kind", ["LlamaTokenizer", "GPT2Tokenizer", "PreTrainedTokenizerFast"])
def test_a_folder_without_its_vocabulary_is_refused(folder, load, kind):
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))
    with pytest.raises(SetupError, match="tokenizer"):
        load(folder)


def test_an_older_vocabulary_file_does_not_stand_in_for_a_lost_tokenizer_json(folder, load):
    forms.remove_tokenizer(folder)
    forms.write_sentencepiece(folder)
    tokenizer = load(folder)
    tokenizer.add_tokens(["<|user|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(SetupError, match=r"tokenizer\.json"):
        load(folder)


@pytest.mark.parametrize("lost", ["merges.txt", "vocab.json"])
def test_half_a_vocabulary_is_refused(folder, load, lost):
    forms.remove_tokenizer(folder)
    forms.write_vocab_and_merges(folder)
    (folder / lost).unlink()
    with pytest.raises(SetupError, match="tokenizer"):
        load(folder)


def test_a_template_in_chat_template_json(folder, load):
    expected = load(folder).apply_chat_template(HELLO)
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    assert load(folder).apply_chat_template(HELLO) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_an_editor_has_saved(folder, load, encoding):
    (folder / "chat_template.jinja").write_text(f"é\n{CHAT_TEMPLATE}\n", "utf-8")
    expected = load(folder).apply_chat_template(HELLO)
    for path in (folder / "chat_template.jinja", *folder.glob("*config.json")):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert load(folder).apply_chat_template(HELLO) == expected
    assert open_folder(folder).generation_config.eos_token_id == 2
