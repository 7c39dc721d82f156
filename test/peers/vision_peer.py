"""Reads a question about an image and our answers as JSON on stdin, and prints transformers' verdict on each token."""

import json
import sys

import torch
import transformers
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.image_utils import load_image


def judge(folder, image, text, answers):
    """For each output token, how far its logit is below the best one, given the same tokens before it."""
    processor = AutoProcessor.from_pretrained(folder, backend="pil")
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=[prompt], images=[[load_image(image)]], return_tensors="pt")
    verdicts = {}
    for answer in set(map(tuple, answers)):
        ids = torch.cat([inputs["input_ids"], torch.tensor([answer[:-1]])], dim=1)
        with torch.no_grad():
            logits = model(input_ids=ids, pixel_values=inputs["pixel_values"], logits_to_keep=len(answer)).logits[0]
        chosen = range(len(answer)), list(answer)
        verdicts[answer] = {
            "promptTokens": inputs["input_ids"].shape[1],
            "shortfalls": (logits.max(-1).values - logits[chosen]).tolist(),
            "logprobs": logits.log_softmax(-1)[chosen].tolist(),
        }
    return [verdicts[tuple(answer)] for answer in answers]


transformers.logging.disable_progress_bar()
json.dump(judge(**json.load(sys.stdin.buffer)), sys.stdout)
