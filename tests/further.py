"""Cases that only `-m exhaustive` runs, since each compiles a program of its own. CI runs another case of each test."""

CASES = {
    "benchmark/test_budgets.py": {
        "test_a_block_drafters_round_moves_little_but_weights_and_cache": ["8B-DFlash-False"],
    },
    "decoding/test_law.py": {
        "test_each_verifier_is_lossless_and_accepts_what_theory_says": ["token-3-1.272"],
        "test_the_law_holds_on_a_transformer_with_filters_and_penalties": ["ngram"],
    },
    "decoding/test_loop.py": {
        "test_each_rounds_draft_logits_equal_an_uncached_pass": ["0.0"],
    },
    "decoding/test_masks.py": {
        "test_a_drafter_that_sits_out_never_falls_further_behind_than_one_pass_reads": ["kforcing"],
        "test_the_law_holds_beside_greedy_rows": ["coupled-0.9932126696832579"],
        "test_the_same_tokens_are_drafted_and_accepted": ["dspark-options2", "kforcing-options3"],
    },
    "decoding/test_scheduler.py": {
        "test_a_drafter_that_sat_out_proposes_what_it_would_have": ["dspark"],
        "test_a_seed_gives_the_same_text_and_logprobs_whatever_the_schedule_and_the_batch": ["tree"],
    },
    "engine/test_hybrid.py": {
        "test_prefixes_are_reused_where_a_state_was_kept": ["ngram-mesh1"],
    },
    "engine/test_prefixes.py": {
        "test_a_cached_prefix_changes_neither_tokens_nor_drafts": ["dspark"],
    },
    "engine/test_structured.py": {
        "test_constrained_sampling_has_the_law_of_the_masked_model_with_any_drafter": ["chain", "plain"],
    },
    "methods/test_trees.py": {
        "test_the_law_of_each_method": ["eagle3-tree"],
    },
    "parallel/test_axes.py": {
        "test_a_checkpoint_loads_into_its_shards": ["gpt2-mesh1"],
        "test_all_five_together": ["dspark-False"],
    },
    "rollouts/test_learning.py": {
        "test_a_drafter_follows_a_policy_that_has_moved_and_is_saved_as_it_is": ["dspark-ngram+-settings1"],
    },
    "rollouts/test_logprobs.py": {
        "test_logprobs_are_of_the_distribution_that_was_sampled_or_of_the_plain_one": ["tree"],
    },
    "rollouts/test_suffix.py": {
        "test_samples_that_draft_for_each_other_follow_the_targets_law": ["False"],
    },
    "training/test_run.py": {
        "test_eight_sequences_are_learned_saved_and_drafted": ["dflash-more2"],
    },
}
FURTHER = {
    f"tests/{path}::{test}[{case}]" for path, tests in CASES.items() for test, cases in tests.items() for case in cases
}
