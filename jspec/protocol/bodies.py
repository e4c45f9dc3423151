"""The bodies of requests: OpenAI's fields, and vLLM's common extras. Any other field is refused by name."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

MOST_SAMPLES = 128  # n
MOST_ANSWERS = 256  # n times the prompts of a batch
MOST_MESSAGES = 4096
MOST_TOOLS = 128
MOST_STOP_STRINGS = 32
LONGEST_STOP_STRING = 128  # the engine's thread looks for each beginning of each, after every step
MOST_STOP_TOKENS = 64
MOST_BIASES = 1024
MOST_TOP_LOGPROBS = 20
LARGEST_COUNT = 2**31 - 1

Item = TypeVar("Item")
# Without `fail_fast`, a list of a million wrong items would make a million errors.
Items = Annotated[list[Item], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0, le=LARGEST_COUNT)]
TokenId = Annotated[StrictInt, Field(ge=0, le=LARGEST_COUNT)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)]
StopString = Annotated[str, Field(max_length=LONGEST_STOP_STRING)]
JsonObject = dict[str, Any]


class Fields(BaseModel):
    """A JSON object in which null is the same as leaving a field out."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None}


class ChatMessage(Fields):
    """Its other keys go to the chat template, and are refused there if the model would not read them."""

    model_config = ConfigDict(extra="allow")

    role: str = Field(examples=["user"])
    content: str | Items[JsonObject] | None = None
    tool_calls: Items[JsonObject] | None = None


class FunctionDefinition(Fields):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class ToolDefinition(Fields):
    type: Literal["function"]
    function: FunctionDefinition


class FunctionName(Fields):
    name: str


class NamedToolChoice(Fields):
    type: Literal["function"]
    function: FunctionName


class NamedSchema(Fields):
    """The answer keeps to the schema, whatever `strict` says."""

    name: str | None = None
    description: str | None = None
    schema_: JsonObject = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Fields):
    json_: JsonObject | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: Items[str] | None = None
    json_object: bool = False


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False
    continuous_usage_stats: Literal[False] = False


class ModelBody(Fields):
    model: str | None = None


class GenerationBody(ModelBody):
    """What chats and completions have in common."""

    max_tokens: Count | None = None
    n: int = Field(1, ge=1, le=MOST_SAMPLES)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[Items[StopString], Field(max_length=MOST_STOP_STRINGS)] | StopString | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = Field(None, max_length=MOST_BIASES)
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    # vLLM's.
    top_k: int | None = Field(None, ge=-1, le=LARGEST_COUNT)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    min_tokens: Count | None = None
    ignore_eos: bool | None = None
    stop_token_ids: Items[TokenId] | None = Field(None, max_length=MOST_STOP_TOKENS)
    skip_special_tokens: bool | None = None
    structured_outputs: StructuredOutputs | None = None
    return_token_ids: bool = False
    cache_salt: str | None = Field(None, min_length=1)

    # These change no answer, at the values that are allowed.
    user: str | None = None
    best_of: Count | None = None
    use_beam_search: Literal[False] = False
    include_stop_str_in_output: Literal[False] = False


class TemplateFields(Fields):
    """What the chat template gets beside the messages."""

    tools: Items[ToolDefinition] | None = Field(None, max_length=MOST_TOOLS)
    chat_template_kwargs: JsonObject | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class ChatBody(GenerationBody, TemplateFields):
    messages: Items[ChatMessage] = Field(min_length=1, max_length=MOST_MESSAGES)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice | None = None
    parallel_tool_calls: bool | None = None
    thinking_budget: Count | None = None

    # These change no answer, at the values that are allowed.
    echo: Literal[False] = False
    store: Literal[False] = False
    metadata: JsonObject | None = None
    modalities: Items[Literal["text"]] | None = None
    prediction: JsonObject | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: JsonObject | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    verbosity: Literal["medium"] = "medium"

    @property
    def prompts(self) -> list[Any]:
        return [as_chat(self.messages)]


class CompletionBody(GenerationBody):
    prompt: str | Items[TokenId] | Items[str] | Items[Items[TokenId]]
    logprobs: TopCount | None = None
    echo: bool = False
    suffix: Literal[""] = ""

    @property
    def prompts(self) -> list[Any]:
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [self.prompt]
        return self.prompt


class TokenizeBody(ModelBody, TemplateFields):
    prompt: str | None = None
    messages: Items[ChatMessage] | None = Field(None, min_length=1, max_length=MOST_MESSAGES)
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(ModelBody):
    tokens: Items[TokenId]


BODY_BY_URL: dict[str, type[ChatBody] | type[CompletionBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
}


def as_chat(messages: list[ChatMessage]) -> list[dict[str, Any]]:
    """OpenAI's client adds `parsed` to a reply, as a copy of its content, and sends it back with the rest."""
    return [message.model_dump(exclude={"parsed"}) for message in messages]
