# Qwen3-4B with its published EAGLE-3 drafter, which was trained with thinking switched off.
version: 1
model: Qwen/Qwen3-4B
drafter: deepseek-ai/eagle3_qwen3_4b_ttt7
chat_template_kwargs: {enable_thinking: false}
