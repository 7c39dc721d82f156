"""Writes a checkpoint with Llama-3.2-1B's shape and random weights: write_1b.py TOKENIZER_FOLDER OUTPUT_FOLDER"""

import sys

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

tokenizer_folder, folder = sys.argv[1:]
config = LlamaConfig(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
    tie_word_embeddings=True,
)
with torch.device("meta"):
    model = LlamaForCausalLM(config).to(torch.bfloat16)
model.to_empty(device="cpu").tie_weights()
for weight in model.requires_grad_(False).parameters():
    weight.uniform_(-0.03, 0.03) if weight.dim() > 1 else weight.fill_(1)
model.save_pretrained(folder)
AutoTokenizer.from_pretrained(tokenizer_folder).save_pretrained(folder)
