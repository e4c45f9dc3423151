"""One of two processes behind a dispatcher. Process 0 acts as a server's routes do, and prints what it saw as JSON."""

import asyncio
import json
import sys
import time

import jax

import jspec
from jspec.parallel import hosts
from jspec.server.dispatch import dispatcher_for

SEEDED = {"max_new_tokens": 12, "temperature": 1, "seed": 3, "ignore_eos": True}
ENDLESS = {"max_new_tokens": 200, "temperature": 1, "ignore_eos": True}
MISREAD = "Process 1 reads this otherwise"
IDLE_SECONDS = 1


def refusal(dispatcher, prompts, options):
    try:
        dispatcher.submit(prompts, options)
    except Exception as error:
        return f"{'ValueError' if isinstance(error, ValueError) else type(error).__name__}: {error}"
    return None


async def serve(dispatcher):
    seen = {}
    dispatcher.warm_up(["Hi"] * 4, ENDLESS)
    running = dispatcher.submit(["Once"] * 2, ENDLESS)
    await anext(aiter(running[0]))
    running[0].cancel()

    joining = dispatcher.submit(["Hi", "Why?"], SEEDED)
    seen["joined_a_running_batch"] = not running[1].done()
    bad_calls = [([""], {}), (["Hi"], {"temperature": -1}), (["Hi"], {"stop": object()}), ([MISREAD], {})]
    seen["refusals"] = [refusal(dispatcher, *call) for call in bad_calls]
    seen["joined"] = [(await request).tokens for request in joining]
    seen["endings"] = [request.result().finish_reason for request in running]

    used = time.process_time()
    time.sleep(IDLE_SECONDS)
    seen["idle_seconds"] = time.process_time() - used
    seen["after_idling"] = [(await request).tokens for request in dispatcher.submit(["Hi", "Why?"], SEEDED)]

    unfinished = dispatcher.submit(["Once"] * 9, ENDLESS)
    dispatcher.close()
    seen["closed_on"] = unfinished[-1].result().finish_reason
    seen["after_closing"] = refusal(dispatcher, ["Hi"], {})
    return seen


def main(model, mesh, drafter, coordinator, process_id):
    hosts.connect(coordinator, 2, process_id)
    hosts.LONGEST_SLEEP_MS = 200  # so that the idle time outlasts several waits
    llm = jspec.LLM(model, None if drafter == "none" else drafter, mesh={mesh: 2}, batch_size=4)
    if process_id == 1:
        requests = llm.requests
        llm.requests = lambda prompts, options: requests(["Other"] if prompts == [MISREAD] else prompts, options)
    assert hosts.anywhere([False, process_id == 1, False]).tolist() == [False, True, False]
    message = b"abc" * hosts.PIECE_BYTES + b"d"
    assert hosts.agree_on_bytes(b"" if process_id else message, len(message)) == message
    dispatcher = dispatcher_for(llm)
    if dispatcher.leads:
        seen = asyncio.run(serve(dispatcher))
    else:
        dispatcher.follow()
        seen = {}
    keys = jax._src.distributed.global_state.client.key_value_dir_get("jspec")
    print("seen", json.dumps(seen | {"tokens": llm.usage.tokens, "keys": len(keys)}))


if __name__ == "__main__":
    main(*sys.argv[1:4], sys.argv[5], int(sys.argv[-1]))
