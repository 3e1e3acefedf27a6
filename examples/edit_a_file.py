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

with LLM(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    reply = llm.submit([{"role": "user", "content": REQUEST}], max_tokens=40)
    print(reply.text())
    print(f"{len(reply.tokens) / reply.n_passes:.2f} tokens per pass")
