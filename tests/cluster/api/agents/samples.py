"""For each dialect, one request that has every kind of block and tool."""

_OBJECT = {"type": "object"}
_TEXT = [{"type": "text", "text": "a"}]
_GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: A"}
_GROUP = {
    "type": "namespace",
    "name": "n",
    "description": "a",
    "tools": [{"type": "custom", "name": "edit", "format": _GRAMMAR}],
}
_FUNCTION = {"type": "function", "name": "f", "parameters": _OBJECT, "strict": False}

_RESPONSES = {
    "instructions": "a",
    "input": [
        {"type": "additional_tools", "tools": [_GROUP]},
        {"role": "user", "content": _TEXT},
        {"type": "reasoning", "summary": [], "encrypted_content": "shoal1.YQ=="},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "a"}]},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "2", "namespace": "n", "name": "edit", "input": ""},
        {"type": "tool_search_call", "call_id": "3", "arguments": {}},
        {"type": "function_call_output", "call_id": "1", "output": "a"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": _TEXT},
        {"type": "tool_search_output", "call_id": "3", "tools": [_FUNCTION]},
    ],
    "tools": [{"type": "web_search"}, {"type": "tool_search", "execution": "client"}],
    "tool_choice": {"type": "allowed_tools", "tools": [_FUNCTION, *_GROUP["tools"]]},
    "text": {"format": {"type": "text"}},
    "reasoning": {"effort": "low"},
    "include": ["reasoning.encrypted_content"],
}
_RESULT = [
    {"type": "tool_reference", "tool_name": "f"},
    {"type": "search_result", "source": "a", "title": "a", "content": _TEXT},
    {"type": "document", "source": {"type": "content", "content": _TEXT}},
]
_ADDED = {"type": "tool_definition", "definition": {"name": "n__edit", "input_schema": _OBJECT}}
_MESSAGES = {
    "max_tokens": 1000,
    "system": _TEXT,
    "messages": [
        {"role": "user", "content": "a"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "", "signature": "shoal1.YQ=="},
                {"type": "tool_use", "id": "1", "name": "f", "input": {}},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": _RESULT}],
        },
        {"role": "system", "content": [{"type": "tool_addition", "tool": _ADDED}]},
    ],
    "tools": [{"name": "f", "input_schema": _OBJECT}, {"type": "web_search_1", "name": "web"}],
    "tool_choice": {"type": "auto"},
    "thinking": {"type": "enabled", "budget_tokens": 500, "display": "omitted"},
    "stop_sequences": ["END"],
}
AGENT_BODIES = {"/v1/responses": _RESPONSES, "/v1/messages": _MESSAGES}
