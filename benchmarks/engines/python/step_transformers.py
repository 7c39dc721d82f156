"""Padded batches, as `generate` runs them, except that a row leaves its batch as soon as it ends."""

import torch
from drive import OPTIONS, drive
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM

MOST_ROWS = 32


class Transformers:
    def __init__(self):
        self.model = AutoModelForCausalLM.from_pretrained(OPTIONS["folder"], dtype=OPTIONS["dtype"])
        self.waiting = []
        self.left = {}

    def add(self, index, prompt_ids, output_tokens):
        self.waiting.append((index, prompt_ids, output_tokens))

    def next_batch(self):
        # Prompts within a factor of two of each other need little padding.
        self.waiting.sort(key=lambda request: len(request[1]))
        longest = max(2 * len(self.waiting[0][1]), 64)
        batch = [request for request in self.waiting[:MOST_ROWS] if len(request[1]) <= longest]
        del self.waiting[: len(batch)]
        width = len(batch[-1][1])
        self.tokens = torch.tensor([[0] * (width - len(ids)) + ids for _, ids, _ in batch])
        self.mask = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for _, ids, _ in batch])
        self.left = {index: output_tokens for index, _, output_tokens in batch}
        self.cache = None

    def step(self):
        if not self.left:
            self.next_batch()
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -self.tokens.shape[1] :]
        output = self.model(
            self.tokens, attention_mask=self.mask, position_ids=positions, past_key_values=self.cache, logits_to_keep=1
        )
        made = list(self.left)
        kept = [row for row, index in enumerate(made) if self.left[index] > 1]
        self.left = {index: count - 1 for index, count in self.left.items() if count > 1}
        self.tokens = output.logits.argmax(-1)[kept]
        self.mask = pad(self.mask[kept], (0, 1), value=1)
        self.cache = output.past_key_values
        if 0 < len(kept) < len(made):
            self.cache.batch_select_indices(torch.tensor(kept))
        return made


torch.set_num_threads(OPTIONS["threads"])
with torch.inference_mode():
    drive(Transformers())
