"""What the server compiles before it says that it is ready."""

import logging

from jspec.engine.capacity import ROW_BUCKETS
from jspec.interface.options import Options
from jspec.protocol.served_model import ServedModel
from jspec.server.dispatch import Dispatcher
from jspec.text.prompts import encode

PROMPT = "Hello"
SALT = "warm-up"

log = logging.getLogger("jspec")


def warm_up(dispatcher: Dispatcher, model: ServedModel) -> None:
    """A program for each size of batch at the model's own settings, and one full batch that has every option.

    A program serves any request that asks for less than it offers, so these are for the longest answers.
    """
    llm = dispatcher.llm
    # This compiles the chat template, and refuses a default that it never reads.
    encode(PROMPT, model.tokenizer, chat_template_kwargs=model.template_defaults)
    prompts = [model.tokenizer.encode(PROMPT)[-1:]]
    usual: Options = {"max_new_tokens": model.cache_length - 1, "temperature": model.defaults["temperature"]}
    smaller_batches = [rows * llm.target.placement.row_shards for rows in ROW_BUCKETS]
    for answers in sorted({min(answers, llm.batch_size) for answers in [*smaller_batches, llm.batch_size]}):
        dispatcher.warm_up(prompts, usual | {"n": answers})

    if not llm.lossy:
        fullest: Options = {"n": llm.batch_size, "temperature": 1.0, "top_logprobs": 1, "regex": "[0-9]+"}
        try:
            dispatcher.warm_up(prompts, usual | fullest)
        except ValueError as error:  # requests without these options can still be served
            log.warning("Sampling with log-probabilities and a constraint could not be warmed up: %s", error)

    # A first run allocates the cache, and imports what is still missing.
    [request] = dispatcher.submit(prompts, {"max_new_tokens": 2, "cache_salt": SALT})
    request.result()
