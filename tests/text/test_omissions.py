"""The model reads all of a chat, or the chat is refused. The templates have the habits of published ones."""

import pytest

from jspec.checkpoints.tokenizer import load_tokenizer
from jspec.text.prompts import encode


def template(turn, roles="('user', 'assistant', 'tool')", before=""):
    """Writes a first system message, and then only the roles that it knows."""
    system = "{% if messages[0].role == 'system' %}[system]{{ messages[0].content }}{% endif %}"
    loop = "{% for m in messages if m.role in " + roles + " %}[{{ m.role }}]" + turn + "{% endfor %}"
    return before + system + loop


CONTENT = "{{ m.content }}"
CALL = "{{ c.function.name }}({{ c.function.arguments | tojson }})"
CALLS = "{% for c in m.tool_calls %}" + CALL + "{% endfor %}"
TEMPLATES = {
    "known roles": template(CONTENT),
    "any role": "{% for m in messages %}[{{ m.role | capitalize }}]{{ m.content }}{% endfor %}",
    "two roles": "{% for m in messages %}{{ 'Q:' if m.role == 'user' else 'A:' }}{{ m.content }}{% endfor %}",
    "no system": "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}",
    "narrator": template(CONTENT, "('user', 'narrator', 'developer')"),
    "asks for tags": template(CONTENT, before="{% for t in tools or [] %}<tool_call>{{ t.function.name }}{% endfor %}"),
    "whole tools": template(CONTENT, before="{{ tools | tojson }}"),
    "first tool": template(CONTENT, before="{{ tools[0].function.name }}"),
    "first call": template(CONTENT + CALLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]")),
    "calls or content": template("{% if m.tool_calls %}" + CALLS + "{% else %}" + CONTENT + "{% endif %}"),
    "content as thinking": template("{% if not m.tool_calls or loop.revindex < 3 %}" + CONTENT + "{% endif %}" + CALLS),
    "mapped arguments": template(
        "{% for c in m.tool_calls %}{{ c.function.name }}"
        "{{ c.function.arguments | tojson if c.function.arguments is mapping }}{% endfor %}"
    ),
    "only strings": template("{{ m.content if m.content is string }}"),
    "first part": template("{{ m.content if m.content is string else m.content[0].text }}"),
    "names": template("{{ m.name }}:" + CONTENT),
    "cuts thinking": template("{{ m.content.split('</think>')[-1].split('<think>')[0] }}"),
    "system in last turn": "{% for m in messages if m.role != 'system' %}[{{ m.role }}]"
    "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}"
    "{% endif %}{{ m.content }}{% endfor %}",
    "options": template(
        "{{ m.thinking }}" + CONTENT, before="{% set mode = 1 %}{% generation %}{{ effort }}{% endgeneration %}"
    ),
}


def message(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments='{"city": "Oslo"}'):
    return {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}


SYSTEM = message("system", "Be brief.")
USER = message("user", "Hi")
ANSWER = message("assistant", "Yes")
CALLING = message("assistant", "Wait", tool_calls=[call("f")])
RESULT = message("tool", "cold", tool_call_id="f", name="f")
TWO_CALLS = message("assistant", None, tool_calls=[call("f"), call("g", "{}")])
TOOLS = [{"type": "function", "function": {"name": name}} for name in "fg"]


@pytest.fixture(scope="module")
def text_of(chat_model):
    tokenizer = load_tokenizer(chat_model)

    def text_of(name, prompt, **options):
        tokenizer.chat_template = TEMPLATES.get(name)
        return tokenizer.decode(encode(prompt, tokenizer, **options))

    return text_of


@pytest.mark.parametrize(
    ("name", "role", "expected"),
    [
        *(("known roles", role, "[user]a") for role in ("User", " USER ", "human", "Human")),
        *(("known roles", role, "[assistant]a") for role in ("Assistant", "AI", "gpt", "bot", "model")),
        *(("known roles", role, "[system]a") for role in ("System", "Developer")),
        *(("known roles", role, "[tool]a") for role in ("function", "ipython", "observation")),
        ("narrator", "narrator", "[narrator]a"),
        ("narrator", "developer", "[developer]a"),
        ("any role", "narrator", "[Narrator]a"),
    ],
)
def test_plain_spellings_of_a_role_are_understood(name, role, expected, text_of):
    assert text_of(name, [message(role, "a")]) == expected


@pytest.mark.parametrize(
    ("name", "chat", "expected"),
    [
        (
            "asks for tags",
            [USER, CALLING, RESULT],
            "[user]Hi[assistant]Wait\n"
            '<tool_call>\n{"name": "f", "arguments": {"city": "Oslo"}}\n</tool_call>[tool]cold',
        ),
        (
            "first call",
            [USER, TWO_CALLS, message("tool", "warm", tool_call_id="g"), RESULT],
            '[user]Hi[assistant]f({"city": "Oslo"})[tool]cold[assistant]g({})[tool]warm',
        ),
        ("known roles", [SYSTEM, message("developer", "In French."), USER], "[system]Be brief.\n\nIn French.[user]Hi"),
        ("system in last turn", [SYSTEM, USER, RESULT], "[user]Be brief.\n\nHi[tool]cold"),
        ("only strings", [USER, message("tool", {"rain": True})], '[user]Hi[tool]{"rain": true}'),
        ("first part", [message("user", ["a", "b"])], "[user]a\nb"),
        ("names", [message("user", "Hi", name="Ada")], "[user]Ada:Hi"),
        ("known roles", [USER, message("assistant", "", refusal="No")], "[user]Hi[assistant]No"),
    ],
)
def test_what_a_template_would_drop_is_written_in_the_familys_form(name, chat, expected, text_of):
    assert text_of(name, chat) == expected


@pytest.mark.parametrize(
    ("name", "chat", "options", "cause"),
    [
        ("known roles", [message("narrator", "Rain."), USER], {}, "the role 'narrator': use one of system, user"),
        ("two roles", [message("narrator", "Rain."), USER], {}, "the role 'narrator'"),
        ("no system", [SYSTEM, USER], {}, "the system message 'Be brief.': move its text into a user's"),
        ("no system", [USER, RESULT], {}, "the tool message 'cold'"),
        ("known roles", [SYSTEM, SYSTEM, USER, message("system", "Late"), USER], {}, "'Late': .* the first system"),
        ("known roles", [USER], {"tools": TOOLS}, "tools, such as 'f'"),
        ("known roles", [USER], {"chat_template_kwargs": {"tools": TOOLS}}, "tools, such as 'f'"),
        ("first tool", [USER], {"tools": TOOLS}, "tools, such as 'g'"),
        ("known roles", [USER, CALLING, RESULT], {}, "tool_calls, such as 'f'"),
        ("first call", [USER, TWO_CALLS, RESULT], {}, "tool_calls, such as 'g'"),
        ("calls or content", [USER, CALLING, RESULT], {}, "the content beside the tool_calls of .* 'Wait'"),
        ("mapped arguments", [message("assistant", None, tool_calls=[call("f", "Oslo")])], {}, "the arguments of"),
        ("known roles", [message("user", "Hi", context="It rains.")], {}, "the key 'context' of the user message 'Hi'"),
        ("known roles", [message("user", "Hi", name="Ada")], {}, "the key 'name'"),
        ("known roles", [message("user", "Hi", images=["cat.png"])], {}, "the key 'images'"),
        (
            "known roles",
            [USER, message("assistant", "So", reasoning_content="Hm")],
            {"chat_template_kwargs": {"continue_final_message": True}},
            "the key 'reasoning_content'",
        ),
    ],
)
def test_what_a_template_leaves_out_is_refused_by_name(name, chat, options, cause, text_of):
    with pytest.raises(ValueError, match=f"the chat template leaves out .*{cause}"):
        text_of(name, chat, **options)


@pytest.mark.parametrize(
    ("name", "turns", "expected"),
    [
        ("known roles", [ANSWER | {"reasoning_content": "Hm"}], "[assistant]Yes"),
        ("known roles", [ANSWER | {"id": "m1", "weight": 0, "liked": True, "metadata": {"by": "x"}}], "[assistant]Yes"),
        ("cuts thinking", [message("assistant", "<think>Hm</think>Yes")], "[assistant]Yes"),
        ("cuts thinking", [message("assistant", "<think>Hm")], "[assistant]"),
        ("content as thinking", [CALLING, RESULT, ANSWER], '[assistant]f({"city": "Oslo"})[tool]cold[assistant]Yes'),
    ],
)
def test_earlier_thinking_and_bookkeeping_may_go_unread(name, turns, expected, text_of):
    assert text_of(name, [USER, *turns, USER]) == f"[user]Hi{expected}[user]Hi"


def test_a_function_is_a_tool(text_of):
    def weather(city: str):
        """Gives the weather.

        Args:
            city: Where.
        """

    assert '"name": "weather", "description": "Gives the weather."' in text_of("whole tools", "Hi", tools=[weather])
    with pytest.raises(ValueError, match="leaves out tools, such as 'weather'"):
        text_of("known roles", "Hi", tools=[weather])


def test_an_option_that_the_template_reads_is_passed_on(text_of):
    assert text_of("options", "Hi", chat_template_kwargs={"effort": "low"}) == "low[user]Hi"


@pytest.mark.parametrize(
    ("name", "prompt", "key", "options", "cause"),
    [
        ("options", "Hi", "efort", {}, "'efort', which .* never reads: leave it out, or did you mean effort"),
        ("options", "Hi", "thinking", {}, "never reads"),  # it reads only a message's
        ("options", "Hi", "mode", {}, "never reads"),  # it sets that itself
        ("options", "Hi", "effort", {"raw": True}, "raw=True skips the chat template, so leave out chat_template_kw"),
        ("options", [5, 6], "effort", {}, "chat_template_kwargs go into the chat template, which token ids skip"),
        (None, "Hi", "effort", {}, "has no chat template, so leave out chat_template_kwargs"),
        ("asks for tags", "Hi", "tools", {"tools": TOOLS}, "have different tools"),
    ],
)
def test_an_option_that_would_have_no_effect_is_refused(name, prompt, key, options, cause, text_of):
    with pytest.raises(ValueError, match=cause):
        text_of(name, prompt, chat_template_kwargs={key: "low"}, **options)
