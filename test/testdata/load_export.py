"""Loads an exported folder as any user of transformers would, and prints what it computes, as JSON.

Usage: load_export.py DIR PROMPT NEW_TOKENS
"""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

folder, prompt, new_tokens = sys.argv[1:]
model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
tokenizer = AutoTokenizer.from_pretrained(folder)
inputs = tokenizer(prompt, return_tensors="pt")
with torch.no_grad():
    logits = model(**inputs).logits[0]
result = {
    "class": type(model).__name__,
    "problems": [str(item) for items in loading.values() for item in items],
    "tokens": inputs.input_ids[0].tolist(),
    "decoded": tokenizer.decode(inputs.input_ids[0]),
    "logits": logits.tolist(),
    "greedy": model.generate(**inputs, max_new_tokens=int(new_tokens), do_sample=False)[0].tolist(),
}
print(json.dumps(result))
