"""A small built-in workload. Acceptance depends on the task, so it mixes arithmetic, code, editing and open chat."""

PROMPTS = [
    "A bakery sells 48 rolls each morning and half as many each afternoon. Rolls cost 3 dollars. "
    "How much does it take in five days? Work step by step.",
    "Write a Python function that merges two sorted lists into one sorted list, with a docstring.",
    "Explain to a ten-year-old why the moon changes shape during the month.",
    "Correct the grammar and repeat the whole text: The children was playing outside when it begun to rain, so they "
    "runned back to the house and there mother gived them towels and hot chocolate.",
    "A tank holds 900 litres. One pipe fills 25 litres a minute and another drains 10. "
    "How long does the empty tank take to fill? Show your reasoning.",
    "Write a Python class for a stack with push, pop and peek, which raises an error when it is empty.",
    "Write a short, polite email asking a landlord to repair a leaking kitchen tap.",
    "List the steps for making a pot of vegetable soup, from shopping to serving.",
]
