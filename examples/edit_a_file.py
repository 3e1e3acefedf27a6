"""Have a model edit a file, with no server. Most of the reply is a copy, which drafts speed up.

python examples/edit_a_file.py [model]
"""

import sys

from kvcache.llm import LLM

SOURCE = """def mean(values):
    total = 0
    for value in values:
        total += value
    return total / len(values)
"""
REQUEST = f"Rename the function `mean` to `average`. Reply with the code only.\n```\n{SOURCE}```"
START = "```python\ndef average"  # So small a model needs to be shown the way.

with LLM(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    chat = [{"role": "user", "content": REQUEST}]
    prompt = llm.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    reply = llm.submit(prompt + START, max_tokens=40)
    print(START + reply.text())
    print(f"{len(reply.tokens) / reply.n_passes:.2f} tokens per pass")
