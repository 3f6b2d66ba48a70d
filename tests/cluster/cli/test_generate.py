import json
from pathlib import Path

from shoal.cluster.cli import request_file
from shoal.cluster.client import Client
from shoal.engine.errors import Overloaded


def prompts(fronts):
    """What the backend was sent, as text."""
    with Client(fronts.address, api_key="key") as client:
        return [client.detokenize(request.prompt_ids) for request in fronts.backend.submitted]


def test_a_prompt_is_streamed_with_its_options(shoal, fronts):
    result = shoal("generate", "Hi", "--max-tokens=9", "--temperature=.5", "--set", "top-p=0.9")
    assert result == (0, "Hello there\n", "")
    options = fronts.backend.submitted[0].options
    assert (options.max_new_tokens, options.top_p, options.samples) == (9, 0.9, True)


def test_a_prompt_can_be_piped_and_sent_as_a_chat(shoal, fronts):
    assert shoal("generate", "--system", "Be brief", stdin="one\ntwo\n").status == 0
    assert "Be brief" in prompts(fronts)[0]
    assert "one\ntwo" in prompts(fronts)[0]


def test_several_choices_are_not_interleaved(shoal, fronts):
    out = shoal("generate", "Hi", "--temperature=1", "--set", "n=2").out
    assert out == "Hello there\n--- choice 1\nHello there\n"


def test_a_model_cannot_drive_the_terminal_and_json_is_exact(shoal, fronts):
    fronts.backend.pieces = ["\x1b]0;", "[red]é\x9b\x07"]
    assert shoal("generate", "Hi").out == "\\x1b]0;[red]é\\x9b\\x07\n"
    assert shoal("chat", stdin="Hi").out == "\\x1b]0;[red]é\\x9b\\x07\n"
    record = json.loads(shoal("generate", "Hi", "--json", "--seed=5").out)
    assert (record["text"], record["seed"]) == ("".join(fronts.backend.pieces), 5)
    assert record["choices"][0]["finish_reason"] == "stop"


def test_bad_lines_get_errors_and_the_rest_get_answers_in_order(shoal, fronts):
    lines = [
        '{"id": "a", "prompt": "one", "max_tokens": 7}',
        '{"prompt": "cut',
        "",
        '{"id": 4, "prompt": "x", "temprature": 1}',
        '{"prompt": "x", "timeout": "soon"}',
        '{"prompt": [999999]}',
        '{"prompt": "\\ud800"}',
        '{"messages": "Hi"}',
        "[1, 2]",
        '{"messages": [{"role": "user", "content": "two"}], "options": {"seed": 3}}',
        '"three"',
    ]
    Path("in.jsonl").write_text("\r\n".join(lines), encoding="utf-16")

    result = shoal("generate", "-i", "in.jsonl", "-o", "out", "--max-tokens=9", "--concurrency=1")

    results = [json.loads(line) for line in Path("out").read_text().splitlines()]
    assert [r["line"] for r in results] == [1, 2, *range(4, 12)]
    assert [r["line"] for r in results if r.get("text") == "Hello there"] == [1, 10, 11]
    assert (results[0]["id"], results[2]["id"], results[-2]["seed"]) == ("a", 4, 3)
    assert [r.options.max_new_tokens for r in fronts.backend.submitted] == [7, 9, 9]
    assert "line 4: unknown option 'temprature'; did you mean 'temperature'?" in result.err
    assert result.status == 1
    assert result.err.endswith("shoal: 7 of 10 requests failed\n")


def test_a_full_queue_is_waited_out(shoal, fronts, monkeypatch):
    monkeypatch.setattr(request_file, "_RETRY_PAUSES_S", (0, 0))
    refusals, submit = [Overloaded("full")] * 2, fronts.backend.submit

    async def refuse_twice(*args):
        if refusals:
            raise refusals.pop()
        return await submit(*args)

    fronts.backend.submit = refuse_twice
    assert json.loads(shoal("generate", "-i", "-", stdin='"Hi"').out)["text"] == "Hello there"


def test_the_input_is_never_overwritten(shoal):
    Path("in.jsonl").write_text('"Hi"')
    assert shoal("generate", "in.jsonl", "-o", "./in.jsonl").failed_with("overwrite")


def test_chat_remembers_until_it_is_reset(shoal, fronts):
    flags = ["--system", "Be brief", "--set", "max_tokens=9"]
    result = shoal("chat", *flags, stdin="one\n\ntwo\n/reset\nthree\n/exit\nfour\n")
    assert result == (0, "Hello there\n" * 3, "")
    _, second, third = prompts(fronts)
    assert second.index("one") < second.index("Hello there") < second.index("two")
    assert "Be brief" in third
    assert "Hello there" not in third
