"""The slow tests that the README's command runs all the same, so that it covers each of these once.

A name without brackets stands for all of its cases.
"""

METHODS = {
    "plain decoding": "decoding/test_loop.py::test_greedy_output_on_a_ragged_batch[plain]",
    "a draft model": "decoding/test_loop.py::test_greedy_output_on_a_ragged_batch[model]",
    "n-gram before a drafter": "methods/test_cheaper.py::test_a_good_match_is_looked_up_and_the_rest_is_drafted[None]",
    "recycle": "methods/test_recycle.py::test_a_repeated_answer_is_drafted_in_long_chains_only_for_its_own_salt",
    "suffix": "cli/test_bulk.py::test_bad_records_get_error_lines_and_a_run_resumes_from_any_byte",
    "EAGLE-1": "methods/test_golden.py::test_every_round_of_a_chain[eagle1-1]",
    "EAGLE-2": "methods/test_golden.py::test_every_round_of_a_dynamic_tree[eagle1-1]",
    "EAGLE-3": "methods/test_golden.py::test_every_round_of_a_chain[eagle3-1]",
    "DFlash": "methods/test_golden.py::test_every_round_of_a_chain[dflash-1]",
    "DFlash 2": "methods/test_blocks.py::test_every_round_of_dflash_2_carries_the_distribution_that_it_drew_from",
    "JetSpec": "methods/test_blocks.py::test_every_round_of_jetspecs_tree[sizing0]",
    "DSpark": "methods/test_golden.py::test_every_round_of_a_chain[dspark-1]",
    "MTP": "methods/test_mtp.py::test_every_round_of_a_chain[qwen3_5]",
    "an assistant": "methods/test_assistant.py::test_every_round_of_a_chain[gemma4-side]",
    "K-Forcing": "methods/test_kforcing.py::test_worked_examples_on_a_known_tape",
}
# Every family's logits are among the quick tests. These decode in ways of their own.
FAMILIES = {
    name: f"models/test_families.py::test_greedy_tokens_in_a_ragged_batch_and_past_the_window[{name}]"
    for name in ("gemma4-side-tree", "gpt-oss-chain", "qwen3_5-tree")
}
AXES = {"all five": "parallel/test_axes.py::test_all_five_together[eagle3-True]"}
COMMANDS = {
    "generate": "cli/test_commands.py::test_generate_streams_the_answer_and_one_line_of_figures",
    "serve": "server/test_openai_client.py::test_a_chat_is_what_generate_gives_and_fits_the_clients_types",
    "serve, with tools": "server/test_openai_client.py::test_a_tool_loop_needs_no_parsing_and_reuses_its_prefix",
    "bench and check": "methods/test_table.py::test_the_commands_take_a_name",
    "train": "released/test_files.py::test_a_killed_run_resumes_to_the_same_drafter[vanilla-version-1]",
}
PROMISES = {
    "the exact law": "decoding/test_law.py::test_each_verifier_is_lossless_and_accepts_what_theory_says[auto-2-1.13]",
    "threads": "engine/test_engine.py::test_threads_that_stream_and_cancel_at_random_get_their_solo_tokens",
    "prefixes": "engine/test_prefixes.py::test_no_guess_of_another_callers_token_can_be_tested",
    "lowering for a TPU": "test_lowering.py::test_a_scheduled_program_lowers_for_a_tpu_with_its_kernels",
}
CHOSEN = {f"tests/{name}" for part in (METHODS, FAMILIES, AXES, COMMANDS, PROMISES) for name in part.values()}
