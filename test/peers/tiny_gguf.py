"""Writes a tiny Llama with random weights for llama-server, at the path given."""

import string
import sys

import numpy as np
from gguf import GGUFWriter, TokenType

WIDTH = 64
tokens = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
tokens |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
first_letter = len(tokens)
tokens |= dict.fromkeys("▁" + string.ascii_lowercase, TokenType.NORMAL)

writer = GGUFWriter(sys.argv[1], "llama")
writer.add_context_length(2048)
writer.add_embedding_length(WIDTH)
writer.add_feed_forward_length(WIDTH)
writer.add_block_count(1)
writer.add_head_count(1)
writer.add_layer_norm_rms_eps(1e-5)
writer.add_tokenizer_model("llama")
writer.add_token_list(list(tokens))
writer.add_token_types(list(tokens.values()))
writer.add_token_scores([0.0] * len(tokens))

random = np.random.default_rng(0)
matrix = lambda rows: random.standard_normal((rows, WIDTH), np.float32) / 8
for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]:
    writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
for name in ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]:
    writer.add_tensor(f"blk.0.{name}.weight", matrix(WIDTH))
writer.add_tensor("token_embd.weight", matrix(len(tokens)))
# The likeliest token is then a letter. Stray bytes would not be text.
head = matrix(len(tokens))
head[:first_letter] = 0
writer.add_tensor("output.weight", head)

writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
