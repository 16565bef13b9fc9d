from functools import partial

import pytest
from calibration_data import ASSISTANT, BOS, EOS, SYSTEM, TOOL, USER, read, saved, tokenizer

from rayquant import RayquantError

OPENAI = [{"role": "system", "content": "3"}, {"role": "user", "content": "4"}, {"role": "assistant", "content": "5"}]
SHAREGPT = [{"from": "system", "value": "3"}, {"from": "Human", "value": "4"}, {"from": "gpt", "value": "5"}]


@pytest.mark.parametrize(
    "row",
    [
        OPENAI,
        {"messages": OPENAI},
        {"conversations": SHAREGPT},
        {"system": "3", "conversations": SHAREGPT[1:]},
        {"Conversation": [{"Role": m["role"], "Content": [{"type": "text", "text": m["content"]}]} for m in OPENAI]},
    ],
)
def test_every_spelling_goes_through_the_template_with_one_bos(row):
    assert tokenizer()("3").input_ids == [BOS, 3]
    assert read([row]) == [[BOS, SYSTEM, 3, USER, 4, ASSISTANT, 5, EOS]]


def test_tool_calls_reach_the_template_and_the_nulls_of_a_table_do_not(tmp_path):
    template = (
        "{{ tools[0].name }}{% for m in messages %} {{ m.role }} {{ m.content }}"
        "{% if 'tool_calls' in m %} {{ m.tool_calls[0].function.arguments.x }}{% endif %}{% endfor %}"
    )
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 7}'}}]},
        {"role": "tool", "content": "8"},
    ]
    path = saved(tmp_path / "a.parquet", [{"messages": messages, "tools": '[{"name": "6"}]'}])
    assert read(path, tokenizer=partial(tokenizer, template)) == [[6, ASSISTANT, 7, TOOL, 8]]


def test_the_date_in_a_template_does_not_change_the_rows():
    assert read([OPENAI], tokenizer=partial(tokenizer, "{{ strftime_now('%y') }}")) == [[25]]


@pytest.mark.parametrize(
    ("messages", "template", "message"),
    [
        (OPENAI, None, "row 1, has chat messages, and the model has no chat template"),
        (OPENAI, "{{ raise_exception('No system role.') }}", r"row 1, is refused .* \(No system role\)"),
        ([*OPENAI, {"role": "user"}], "3", "row 1, message 4, is not an object with a role and content"),
        (["4"], "3", "message 1, is not an object"),
        ({"role": "user"}, "3", "messages that are not a list"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "3", "content that is not text"),
    ],
)
def test_bad_chats_are_named(messages, template, message):
    with pytest.raises(RayquantError, match=message):
        read([{"messages": messages}], tokenizer=partial(tokenizer, template))
