# A few minutes on a CPU, to see training work. The drafter that it makes is poor.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
method: eagle3
samples: 48
max_new_tokens: 96
length: 256
draft_vocab: 2048
draft_tokens: 2
minutes: 1
held_back: 4
evaluations: 1
