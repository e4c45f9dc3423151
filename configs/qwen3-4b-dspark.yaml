# Qwen3-4B with its published DSpark drafter, which was trained with thinking switched off.
version: 1
model: Qwen/Qwen3-4B
drafter: deepseek-ai/dspark_qwen3_4b_block7
chat_template_kwargs: {enable_thinking: false}
