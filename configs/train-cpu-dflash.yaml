# DFlash on a small CPU. Add --prompts, and the same --data FILE for each method, so that the answers are made once.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
method: dflash
max_new_tokens: 192
length: 384
data_minutes: 45
draft_tokens: 3
layers: 1
feature_layers: [15, 27, 29]
draft_vocab: 4096
anchors: 200
learning_rate: 0.0005
epochs: 3
evaluations: 3
