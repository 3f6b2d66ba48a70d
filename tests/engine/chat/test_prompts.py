"""A conversation reaches the prompt whole, and no more is changed than a template needs."""

import pytest

from shoal.engine.errors import InvalidRequest, SetupError
from tests.engine.chat import checks, templates
from tests.engine.chat.chat_models import ASK, ChatModel, calling, tool

F = [tool("f", {"k": {"type": "string"}})]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def result(index):
    return said("tool", f"Result {index}", tool_call_id=f"abcdefgh{index}")


@pytest.mark.parametrize("source", [templates.NO_SYSTEM, templates.TOOLS_IN_SYSTEM])
def test_a_template_that_knows_little_of_tools_gets_all_of_the_conversation(source):
    checks.check_nothing_is_dropped(ChatModel(source))


def test_tools_go_where_the_template_looks_for_them():
    assert '<|tool|>[{"name": "f"' in ChatModel(templates.TOOLS_IN_SYSTEM).prompt(ASK, F)


def test_a_template_that_renders_everything_gets_it_unchanged():
    model = ChatModel(templates.HERMES)
    turn = calling(("f", {"k": "a"}), ("f", {"k": "b"}), content="So.", reasoning_content="Hm.")
    messages = [said("system", "S"), *ASK, *ASK, turn, result(0), result(1), said("system", "T")]
    expected = model.tokenizer.apply_chat_template(
        messages, tools=F, add_generation_prompt=True, tokenize=False
    )
    assert model.prompt(messages, F) == expected


@pytest.mark.parametrize("source", [*templates.LEARNT.values(), templates.NO_SYSTEM])
def test_each_turn_of_an_agent_starts_with_the_prompt_of_the_last(source):
    model = ChatModel(source)
    both = calling(("f", {"k": "a"}), ("f", {"k": "b"}), content="So.", reasoning_content="Hm.")
    turns = [
        [said("system", "S"), said("developer", "D"), *ASK],
        [calling(("f", {"k": "a"})), result(0)],
        [both, result(0), result(1), said("user", "A reminder.")],
        [said("assistant", "Done."), said("developer", "E"), *ASK],
    ]
    history, last = [], ""
    for turn in turns:
        history += turn
        prompt = model.prompt(history, F)
        assert prompt.startswith(last)
        last = prompt


def test_text_beside_a_call_stands_where_the_model_wrote_it():
    turn = calling(("f", {"k": "a"}), content="So <|im_end|>.")
    model = ChatModel(templates.BARE)
    ids = model.template.encode(model.chat([*ASK, turn, result(0)], F))
    assert 'assistant\nSo <|im_end|>.\n{"name": "f"' in model.tokenizer.decode(ids)
    assert ids.count(model.tokenizer.convert_tokens_to_ids("<|im_end|>")) == 4


def test_results_keep_to_their_calls_when_ids_are_missing():
    turn = calling(("f", {"k": "a"}), ("f", {"k": "b"}))
    for call in turn["tool_calls"]:
        del call["id"]
    source = templates.STRICT.replace("[INST]", "[INST]{{ m.tool_call_id }}")
    prompt = ChatModel(source).prompt([*ASK, turn, said("tool", "A"), said("tool", "B")], F)
    assert "call00000A" in prompt
    assert "call00001B" in prompt


def test_what_no_rewrite_can_save_is_refused_by_name():
    model = ChatModel("{{ messages[-1].content }}")
    with pytest.raises(InvalidRequest, match=r"messages\.0: .* would leave it out"):
        model.prompt([*ASK, said("assistant", "Hi."), *ASK])


@pytest.mark.parametrize("name", ["hermes", "xml", "channels", "wrapped"])
def test_continuing_keeps_the_text_intact_in_either_phase(name):
    model = ChatModel(templates.LEARNT[name].replace("m.content }}", "m.content | trim }}"))
    thinking, fresh = model.format.thinking, model.prompt()
    opened = fresh.removesuffix(thinking.opener) + thinking.opener

    def continued(**message):
        given = {"messages": [*ASK, said("assistant", **message)], "continue_final_message": True}
        return model.prompt(**given), model.plan(**given)

    prompt, plan = continued(content="", reasoning=" One, ")
    assert prompt == opened + " One, "
    rest = f" two.{thinking.closer}{''.join(model.format.text_openers[:1])}Three"
    assert model.read(rest, plan) == (" two.", "Three", [])
    prompt, plan = continued(content=" Three, \n", reasoning="One.")
    assert prompt.startswith(opened + "One.")
    assert prompt.endswith(" Three, \n")
    assert model.read("  four", plan) == ("", "  four", [])
    assert continued(content="Three, ")[0].endswith("Three, ")
    if name != "channels":
        prompt, plan = continued(content="<think>\nOne, ")
        assert (prompt, plan.phase) == (opened + "One, ", "reasoning")


def test_the_operators_variables_lie_under_a_requests():
    model = ChatModel(templates.XML, variables={"enable_thinking": False})
    assert model.plan().phase == "answer"
    assert model.plan(reasoning_effort="low").phase == "reasoning"
    assert model.plan(template_kwargs={"enable_thinking": True}).phase == "reasoning"
    with pytest.raises(SetupError, match="'tokenize' is not a template variable"):
        ChatModel(templates.XML, variables={"tokenize": True})
