"""Reads a job as JSON on stdin, and prints what transformers makes of it. transformers.test.ts drives it."""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast


def load_tokenizer(folder):
    """Follows tokenizer.json. AutoTokenizer would lose SmolLM2's rule that cuts before digits."""
    return PreTrainedTokenizerFast.from_pretrained(folder)


def encode(folder, texts, chats):
    tokenizer = load_tokenizer(folder)
    return {
        "texts": [tokenizer.encode(text, verbose=False) for text in texts],
        "chats": [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in chats],
    }


def judge(folder, completions):
    """For each output token, how far its logit is below the best one, given the same tokens before it."""
    tokenizer = load_tokenizer(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    verdicts = []
    for completion in completions:
        prompt, output = tokenizer.encode(completion["prompt"]), completion["tokenIds"]
        with torch.no_grad():
            logits = model(torch.tensor([prompt + output[:-1]]), logits_to_keep=len(output)).logits[0]
        shortfalls = logits.max(-1).values - logits[range(len(output)), output]
        logprobs = logits.log_softmax(-1)[range(len(output)), output]
        text = tokenizer.decode(output, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        verdicts.append({"shortfalls": shortfalls.tolist(), "logprobs": logprobs.tolist(), "text": text})
    return verdicts


def narrow(folder, to):
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(to)
    load_tokenizer(folder).save_pretrained(to)


job = json.load(sys.stdin.buffer)
json.dump({"encode": encode, "judge": judge, "narrow": narrow}[job.pop("task")](**job), sys.stdout)
