from functools import partial

import pytest
from calibration_data import ASSISTANT, BOS, EOS, SYSTEM, TOOL, USER, read, saved, tokenizer

from rayquant import RayquantError
from rayquant.calibration.chat import chat_of
from rayquant.calibration.chat_template import rendered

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
        ([{"role": "user", "content": 4}], "3", "content that is not text"),
    ],
)
def test_bad_chats_are_named(messages, template, message):
    with pytest.raises(RayquantError, match=message):
        read([{"messages": messages}], tokenizer=partial(tokenizer, template))


def calling(arguments):
    call = {"type": "function", "function": {"name": "tide", "arguments": arguments}}
    return [{"role": "user", "content": "When?"}, {"role": "assistant", "content": None, "tool_calls": [call]}]


def each_call(written):
    calls = "{% for c in m.tool_calls or [] %}" + written + "{% endfor %}"
    return "{% for m in messages %}{{ m.content or '' }}" + calls + "{% endfor %}"


def text_of(messages, template, **how):
    return rendered(chat_of(messages, {}), tokenizer(template), **how).text


JOINS_TEXT = each_call("{{ '>' + c.function.arguments }}")
QUOTES_OBJECTS = each_call(">{{ c.function.arguments | tojson }}")
LISTS_OBJECTS = each_call("{% for key, value in c.function.arguments.items() %}>{{ key }}={{ value }}{% endfor %}")
TAKES_BOTH = each_call("{% set a = c.function.arguments %}>{{ a if a is string else a | tojson }}")
PRINTS_CONTENT = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
ONLY_STRINGS = (
    "{% for m in messages %}{{ m.reasoning_content or '' }}[{{ m.content if m.content is string else '' }}]{% endfor %}"
)
ONLY_PARTS = "{% for m in messages %}{% for p in m.content or [] %}<{{ p.thinking or p.text }}>{% endfor %}{% endfor %}"
THINKING = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "No."}]
WRITTEN = '{"name": "tide", "arguments": {"a": 1}}'


@pytest.mark.parametrize(
    ("messages", "template"),
    [
        (calling('{"a":1}'), JOINS_TEXT),
        (calling('{"a":1}'), TAKES_BOTH),
        (calling("not JSON"), QUOTES_OBJECTS),
        (calling({"a": None}), QUOTES_OBJECTS),
        (calling({"a": 1}), LISTS_OBJECTS),
        ([{"role": "assistant", "content": THINKING}], ONLY_PARTS),
        ([{"role": "assistant", "content": None, "reasoning_content": "Hm."}], ONLY_STRINGS),
        ([{"role": "assistant", "reasoning_content": "Hm."}], ONLY_STRINGS),
        ([{"role": "user", "content": "None"}, {"role": "assistant", "content": None}], ONLY_STRINGS),
    ],
)
def test_a_chat_that_the_template_takes_is_rendered_as_the_tokenizer_renders_it(messages, template):
    assert text_of(messages, template) == tokenizer(template).apply_chat_template(messages, tokenize=False)


@pytest.mark.parametrize(
    ("messages", "template", "text"),
    [
        (calling({"a": 1}), JOINS_TEXT, 'When?>{"a": 1}'),
        (calling('{"a":1}'), QUOTES_OBJECTS, 'When?>{"a": 1}'),
        (calling("{}"), QUOTES_OBJECTS, "When?>{}"),
        (calling('{"a":1}'), LISTS_OBJECTS, "When?>a=1"),
        ([{"role": "assistant", "content": None}], "{{ '>' + messages[0].content }}", ">"),
        ([{"role": "assistant", "content": None}], PRINTS_CONTENT, "[]"),
        ([{"role": "assistant", "content": THINKING}], PRINTS_CONTENT, "[No.]"),
        ([{"role": "assistant", "content": THINKING}], ONLY_STRINGS, "Hm.[No.]"),
        ([{"role": "user", "content": "Yes."}], ONLY_PARTS, "<Yes.>"),
        ([{"from": "function_call", "value": WRITTEN}], LISTS_OBJECTS, ">a=1"),
        ([{"from": "function_call", "value": f"[{WRITTEN}, {WRITTEN}]"}], JOINS_TEXT, '>{"a": 1}>{"a": 1}'),
        ([{"from": "function_call", "value": WRITTEN}], PRINTS_CONTENT, f"[{WRITTEN}]"),
        ([{"role": "assistant", "function_call": {"name": "f", "arguments": '{"a":1}'}}], LISTS_OBJECTS, ">a=1"),
        (
            [{"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": {"a": 1}}]}],
            LISTS_OBJECTS,
            ">a=1",
        ),
    ],
)
def test_a_chat_is_respelled_where_the_template_would_fail_or_garble_it(messages, template, text):
    assert text_of(messages, template) == text


def test_the_first_releases_spelling_is_kept_for_its_jobs():
    assert text_of(calling('{"a":1}'), TAKES_BOTH, as_first_release=True) == 'When?>{"a": 1}'
    assert text_of([{"from": "function_call", "value": WRITTEN}], LISTS_OBJECTS, as_first_release=True) == WRITTEN


def test_a_tables_calls_do_not_get_each_others_arguments(tmp_path):
    path = saved(tmp_path / "a.parquet", [{"messages": calling({"3": 4})}, {"messages": calling({"5": 6})}])
    template = each_call("{% for key, value in c.function.arguments.items() %} {{ key }} {{ value }}{% endfor %}")
    assert read(path, tokenizer=partial(tokenizer, template)) == [[0, 3, 4], [0, 5, 6]]
    assert len(read(path, tokenizer=partial(tokenizer, template), as_first_release=True)[0]) == 5


def chats(good, bad):
    rows = [{"messages": [{"role": "user", "content": "3"}]}] * good
    return [*rows[:1], *[{"messages": [{"role": "assistant", "content": "4"}]}] * bad, *rows[1:]]


def user_first():
    return tokenizer("{{ raise_exception('User first.') if messages[0].role != 'user' }}{{ messages[0].content }}")


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_few_rows_that_cannot_be_rendered_are_skipped_and_counted(shuffle):
    remarks = []
    rows = [*chats(37, 2), {"messages": [{"role": "user"}]}]
    assert read(rows, tokenizer=user_first, notify=remarks.append, shuffle=shuffle) == [[3]] * 37
    assert [remark.partition(".")[0] for remark in remarks] == ["Skipped 3 of 40 rows that cannot be rendered"]


def test_rows_that_are_only_read_ahead_are_not_counted():
    remarks = []
    assert read(chats(1, 50), tokenizer=user_first, notify=remarks.append, samples=1) == [[3]]
    assert not remarks


@pytest.mark.parametrize(("good", "bad", "count"), [(30, 10, "10 of the first 40"), (1, 5000, "100 of the first 101")])
def test_many_rows_that_cannot_be_rendered_end_the_job(good, bad, count):
    with pytest.raises(RayquantError, match=rf"row 2, is refused .*User first.* {count} rows cannot be rendered"):
        read(chats(good, bad), tokenizer=user_first)


@pytest.mark.parametrize(
    ("row", "remark"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}, {"text": "3"}]}]}, "Dropped 1 image"),
        ({"messages": [{"role": "user", "content": [{"image": "a"}, {"audio": "b"}, "3"]}]}, "Dropped 2 images"),
        ({"messages": [{"role": "user", "content": "3"}], "images": ["a", "b"]}, "Dropped 2 images"),
        ({"messages": [{"role": "user", "content": "3"}, calling("{}")[1]]}, "Dropped 1 tool call"),
    ],
)
def test_what_is_dropped_is_counted_and_said(row, remark):
    remarks = []
    assert read([row], notify=remarks.append)[0][:3] == [BOS, USER, 3]
    assert len(remarks) == 1
    assert remarks[0].startswith(remark)


def test_an_instruction_has_its_system_prompt_and_history_and_needs_no_template():
    row = {"system": "3", "history": [["4", "5"]], "instruction": "6", "context": "7", "response": "8"}
    assert read([row]) == [[BOS, SYSTEM, 3, USER, 4, ASSISTANT, 5, USER, 6, 7, ASSISTANT, 8, EOS]]
    assert read([row], tokenizer=partial(tokenizer, None)) == [[BOS, 3, 4, 5, 6, 7, 8]]
    assert read([row | {"text": "9"}]) == [[BOS, 9]]
    assert read([{"prompt": "3", "completion": "4"}, {"prompt": "", "completion": None}]) == [[BOS, 3, 4]]
