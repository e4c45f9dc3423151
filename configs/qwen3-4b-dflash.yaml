# Qwen3-4B with its published DFlash drafter, which was trained with thinking switched off.
version: 1
model: Qwen/Qwen3-4B
drafter: z-lab/Qwen3-4B-DFlash-b16
chat_template_kwargs: {enable_thinking: false}
