# EAGLE-1 on a small CPU. Add --prompts, and the same --data FILE for each method, so that the answers are made once.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
method: eagle1
max_new_tokens: 192
length: 384
data_minutes: 45
draft_tokens: 3
anchors: 128
learning_rate: 0.001
epochs: 2
evaluations: 2
