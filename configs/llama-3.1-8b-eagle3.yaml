# Llama-3.1-8B, which is gated, with its published EAGLE-3 drafter and the tree of the EAGLE-3 paper.
version: 1
model: meta-llama/Llama-3.1-8B-Instruct
drafter: yuhuili/EAGLE3-LLaMA3.1-Instruct-8B
draft_tokens: 8
tree_nodes: 60
tree_width: 10
