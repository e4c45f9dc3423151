"""For each family, a short chat template with the habits of the published one, and a reply as its model writes it."""

from dataclasses import dataclass, field

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from jspec.text.chats import render
from jspec.text.replies.forms import form_of
from jspec.text.replies.parser import Parsed, ReplyParser

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecasts.", "parameters": PARAMETERS}}]
QUESTION = [{"role": "user", "content": "Rain? Do not <think>"}]
OSLO = ("weather", '{"city": "Oslo", "days": 2}')
BERN = ("weather", '{"city": "Bern"}')


@dataclass
class Family:
    template: str
    reply: str
    reasoning: str | None = None
    content: str | None = None
    calls: tuple = ()
    options: dict = field(default_factory=dict)
    response_template: dict | None = None

    def tokenizer(self, special=()):
        """One token for each byte, and one for each of the `special` texts."""
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(["</s>", *special])
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=self.template)
        tokenizer.response_template = self.response_template
        return tokenizer

    def prompt(self, chat=QUESTION):
        return render(chat, self.tokenizer(), self.options | ({"tools": TOOLS} if self.calls else {}))

    def reader(self, tools=TOOLS, constrained=False):
        """A function from the pieces of a reply to its message."""
        form = form_of(self.tokenizer())
        prompt = self.prompt()

        def read(*pieces):
            parser = ReplyParser(form, prompt, tools, constrained)
            parts = [parser.feed(piece) for piece in pieces[:-1]] + [parser.feed(pieces[-1], final=True)]
            return joined(parts)

        return read


def joined(parts):
    calls = [call for part in parts for call in part.tool_calls]
    assert [call["index"] for call in calls] == list(range(len(calls)))
    return Parsed("".join(part.content for part in parts), "".join(part.reasoning for part in parts), calls).message()


def summary(message):
    calls = tuple((call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"])
    return message["reasoning"], message["content"], calls


def each_message(turn, generation_prompt, tools="{{ tools | tojson if tools }}"):
    return (
        tools
        + "{% for m in messages %}"
        + turn
        + "{% endfor %}{% if add_generation_prompt %}"
        + generation_prompt
        + "{% endif %}"
    )


def each_call(call, between=""):
    loop = "{% for c in m.tool_calls %}{% set f = c.function %}{{ '" + between + "' if not loop.first }}"
    return loop + call + "{% endfor %}"


def chatml(assistant, opening="", **more):
    turn = (
        "<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}" + assistant + "{% else %}{{ m.content }}{% endif %}"
    )
    return each_message(turn + "<|im_end|>\n", "<|im_start|>assistant\n" + opening, **more)


def tagged(arguments):
    return '<tool_call>\n{"name": "weather", "arguments": ' + arguments + "}\n</tool_call>"


JSON_CALLS = "{{ m.content }}{{ '\n' if m.content and m.tool_calls }}" + each_call(
    '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>', "\n"
)
QWEN3 = chatml(
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content.strip('\n') }}\n</think>\n\n{% endif %}" + JSON_CALLS,
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
)
QWEN35 = chatml(
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{{ m.content }}{{ '\n\n' if m.content and m.tool_calls }}"
    + each_call(
        "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments | items %}"
        "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        "\n",
    ),
    "<think>\n",
)
SMOLLM3_OFF = "{% if enable_thinking is false %}<think>\n\n</think>\n{% endif %}"
SMOLLM3 = chatml(
    SMOLLM3_OFF + "{{ m.content }}", SMOLLM3_OFF, tools="{% if xml_tools %}{{ xml_tools }}<tool_call>{% endif %}"
)
DEEPSEEK = each_message(
    "{{ '<\uff5cAssistant\uff5c>' if m.role == 'assistant' }}{{ m.content.split('</think>')[-1] }}",
    "<\uff5cAssistant\uff5c><think>\n",
    tools="",
)
LLAMA = each_message(
    "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{% if 'tool_calls' in m %}"
    + each_call('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
    + "{% else %}{{ m.content }}{% endif %}<|eot_id|>",
    "<|start_header_id|>assistant<|end_header_id|>\n\n",
    tools="Environment: ipython {{ tools | tojson }}",
)
MISTRAL_USER = "{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
MISTRAL = each_message(
    "{% set message = m %}"
    + MISTRAL_USER
    + '{% elif m.tool_calls %}{{- "[TOOL_CALLS] [" }}'
    + each_call('{{ (f | tojson)[:-1] }}, "id": "{{ c.id if c.id | length == 9 else raise_exception("id") }}"}', ", ")
    + "]</s>{% else %}{{ m.content }}</s>{% endif %}",
    "",
)
MAGISTRAL = each_message(
    "{# [THINK] #}"
    + MISTRAL_USER
    + "{% else %}{{ m.content }}"
    + each_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")
    + "</s>{% endif %}",
    "",
)
GEMMA4 = each_message(
    "{% if m.role == 'tool' %}<|tool_response>{{ m.content }}<tool_response|>{% else %}"
    "<|turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{% if m.get('reasoning') %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}"
    + each_call(
        "<|tool_call>call:{{ f.name }}{{ '{' }}{% for key, value in f.arguments | dictsort %}{{ key }}:"
        """{{ '<|"|>' + value + '<|"|>' if value is string else value }}{{ ',' if not loop.last }}{% endfor %}}"""
        "<tool_call|>"
    )
    + "{% if m.content %}{{ m.content }}<turn|>\n{% endif %}{% endif %}",
    "{% if messages[-1].role != 'tool' %}<|turn>model\n{% endif %}",
)
GPT_OSS = each_message(
    "{% if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% elif m.tool_calls %}"
    "{{ raise_exception('both') if m.content and m.thinking }}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|><|start|>assistant"
    + each_call(" to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>")
    + "{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}",
    "<|start|>assistant",
)
OWN_RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "<muse>", "close": "</muse>"},
        "tool_calls": {
            "open_pattern": r"\s*<use (?P<name>\w+)>",
            "close": "</use>",
            "repeats": True,
            "content": "kv-lines",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|im_end|>"},
    },
}
OWN_TEMPLATE_WITH_HEADERS = {
    "start_anchor": "<|start|>assistant",
    "fields": {
        "thinking": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        "content": {"open": "<|channel|>final<|message|>", "close": "<|end|>"},
        "tool_calls": {
            "open_pattern": r"<\|channel\|>commentary to=functions\.(?P<name>\w+).*?<\|message\|>",
            "close": "<|call|>",
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}

TWO_TAGGED = tagged(OSLO[1]) + "\n" + tagged(BERN[1])
NESTED = "<tool_call>\n<function=weather>\n<parameter=city>\n{}\n</parameter>\n{}</function>\n</tool_call>"
GEMMA_OSLO = '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
THINKING_OFF = {"enable_thinking": False}

# Replies that the template can write again exactly.
REPEATABLE = {
    "Qwen2.5": Family(chatml(JSON_CALLS), "Wait.\n" + TWO_TAGGED, None, "Wait.", (OSLO, BERN)),
    "Qwen3": Family(QWEN3, "<think>\nHm. \n</think>\n\nWait.\n" + TWO_TAGGED, "Hm. ", "Wait.", (OSLO, BERN)),
    "Qwen3, not thinking": Family(QWEN3, tagged(OSLO[1]), calls=(OSLO,), options=THINKING_OFF),
    "Qwen3.5": Family(
        QWEN35,
        "Hm.\n</think>\n\nWait.\n\n"
        + NESTED.format("Oslo", "<parameter=days>\n2\n</parameter>\n")
        + "\n"
        + NESTED.format("Bern", ""),
        "Hm.",
        "Wait.",
        (OSLO, BERN),
    ),
    "SmolLM3": Family(SMOLLM3, "<think>\nHm.\n</think>\n" + tagged(OSLO[1]), "Hm.", None, (OSLO,)),
    "SmolLM3, answering": Family(SMOLLM3, "<think>\nHm.\n</think>\nNo.", "Hm.", "No."),
    "SmolLM3, not thinking": Family(SMOLLM3, tagged(OSLO[1]), calls=(OSLO,), options=THINKING_OFF),
    "Llama": Family(LLAMA, '{"name": "weather", "parameters": ' + OSLO[1] + "}", calls=(OSLO,)),
    "Mistral": Family(
        MISTRAL,
        'Wait.[TOOL_CALLS] [{"name": "weather", "arguments": ' + OSLO[1] + ', "id": "abc123XYZ"}]',
        None,
        "Wait.",
        (OSLO,),
    ),
    "Magistral": Family(
        MAGISTRAL,
        f"[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{OSLO[1]}[TOOL_CALLS]weather[ARGS]{BERN[1]}",
        "Hm.",
        None,
        (OSLO, BERN),
    ),
    "Gemma 4": Family(GEMMA4, "<|channel>thought\nHm.\n<channel|>" + GEMMA_OSLO * 2, "Hm.", None, (OSLO, OSLO)),
    "gpt-oss": Family(
        GPT_OSS, ANALYSIS + " to=functions.weather<|channel|>commentary json<|message|>" + OSLO[1], "Hm.", None, (OSLO,)
    ),
}
FAMILIES = REPEATABLE | {
    "DeepSeek-R1": Family(DEEPSEEK, "Hm.\n</think>\n\nNo.", "Hm.", "No."),
    "Llama, with its tag": Family(
        LLAMA, '<|python_tag|>{"type": "function", "name": "weather", "parameters": ' + OSLO[1] + "}", calls=(OSLO,)
    ),
    "Gemma 4, with content": Family(GEMMA4, "Wait." + GEMMA_OSLO, None, "Wait.", (OSLO,)),
    "gpt-oss, answering": Family(GPT_OSS, ANALYSIS + "<|channel|>final<|message|>No.", "Hm.", "No."),
    "gpt-oss, with content": Family(
        GPT_OSS,
        ANALYSIS + "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
        "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>" + OSLO[1],
        "Hm.",
        "Wait.",
        (OSLO,),
    ),
    "its own response template, with headers": Family(
        GPT_OSS,
        ANALYSIS + "<|channel|>commentary to=functions.weather json<|message|>" + OSLO[1],
        "Hm.",
        None,
        (OSLO,),
        response_template=OWN_TEMPLATE_WITH_HEADERS,
    ),
    "its own response template": Family(
        QWEN3,
        "<muse>Hm.</muse>Wait.\n<use weather>city: Oslo\ndays: 2</use>",
        "Hm.",
        "Wait.",
        (OSLO,),
        response_template=OWN_RESPONSE_TEMPLATE,
    ),
}
