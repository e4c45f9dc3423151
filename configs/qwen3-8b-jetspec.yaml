# Qwen3-8B with its published JetSpec drafter and its authors' tree, with thinking switched off.
version: 1
model: Qwen/Qwen3-8B
drafter: JetSpec/jetspec-qwen3-8b
tree_nodes: 128
tree_width: 7
chat_template_kwargs: {enable_thinking: false}
