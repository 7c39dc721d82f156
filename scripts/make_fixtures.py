"""Writes the tokenizers and models of test/fixtures, with what tokenizers and transformers compute from them.

    pip install -r scripts/requirements.txt accelerate && pip install --no-deps auto-gptq==0.7.1 autoawq==0.2.7.post3
    python scripts/make_fixtures.py [MODEL...]

Only packed weights are stored. Any other tensor is a seed and a range, from which test/support/tiny-model.ts makes the
same values.
"""

import base64
import json
import math
import sys
import tempfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import transformers
from packers import pack
from safetensors import safe_open
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

FIXTURES = Path(__file__).resolve().parent.parent / "test" / "fixtures"
CORPUS = (FIXTURES / "corpus.txt").read_text(encoding="utf-8").splitlines(keepends=True)
VOCAB_SIZE = 500


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False) + "\n", encoding="utf-8")


# Tokenizers

TEXTS = [
    "",
    " ",
    "Hello, world! It's late, and THEY'LL wait.",
    "  two spaces before,   three inside,\ttabs\n\n\nand lines \r\n",
    "你是谁？今天的天气很好。鑫",
    "🙂🚢 👩‍👩‍👧 🇳🇴",
    "1234567 3.14159 x² ½ ①② １２ ٣٤",
    "a  ² b  １ c",
    "cafe\u0301 and café",
    "one\u00a0two \u0085 three  \ufeff four\u2028five",
    "<s>in<|im_start|>between <|eot_id|> special</s> ones<|im_end|>\n<think> x",
    "".join(CORPUS),
]
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " 你是谁? "},
    {"role": "assistant", "content": "A ferry."},
    {"role": "user", "content": "Where to?"},
]
HEADER_TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
    {% if message.role not in ['system', 'user', 'assistant'] %}
        {{ raise_exception('Unknown role: ' + message.role) }}
    {% endif %}
<|start_header_id|>{{ message.role }}<|end_header_id|>
{{ message.content | trim }}<|eot_id|>
{%- endfor %}
{% if add_generation_prompt %}
<|start_header_id|>assistant<|end_header_id|>
{% endif %}"""
TURN_TEMPLATE = (
    "{% if tools is not none %}Tools are at hand.{% endif %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
BRACKET_TEMPLATE = (
    "{% for turn in messages %}{% if turn.role == 'assistant' %} {{ turn.content }}{{ eos_token }}"
    "{% else %}{{ bos_token }}[{{ turn.role | upper }}] {{ turn.content.strip() }}{% endif %}{% endfor %}"
)


def word_splitter(most_digits):
    """Llama 3 and Qwen2 cut words alike, but for the length of a run of digits."""
    words = [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        r"[^\r\n\p{L}\p{N}]?\p{L}+",
        rf"\p{{N}}{{1,{most_digits}}}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
    split = pre_tokenizers.Split(Regex("|".join(words)), "isolated")
    return [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]


def add_bos(tokenizer, bos):
    special = [(bos, tokenizer.token_to_id(bos))]
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=special)


def train_byte_level(steps, special, plain=(), **bpe):
    tokenizer = Tokenizer(models.BPE(**bpe))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    size = VOCAB_SIZE - len(special) - len(plain)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(list(plain))
    return tokenizer


def train_sentence_piece():
    special = ["<unk>", "<s>", "</s>"]
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    learner = Tokenizer(models.BPE())
    # Training on uncut lines gives merges across spaces, on which the ways of cutting disagree.
    learner.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    trainer = trainers.BpeTrainer(vocab_size=VOCAB_SIZE, special_tokens=special + byte_tokens, show_progress=False)
    learner.train_from_iterator([line.rstrip() for line in CORPUS], trainer)
    learned = json.loads(learner.to_str())["model"]
    merges = [tuple(merge) for merge in learned["merges"]]
    tokenizer = Tokenizer(models.BPE(learned["vocab"], merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.add_special_tokens(special)
    add_bos(tokenizer, "<s>")
    return tokenizer


def train_tokenizers():
    """Gives each name's tokenizer and its tokenizer_config.json."""
    marks = ["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
    llama3 = train_byte_level(word_splitter(3), marks, ignore_merges=True)
    add_bos(llama3, marks[0])

    turn_marks = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    qwen2 = train_byte_level(word_splitter(1), turn_marks, plain=["<think>"])
    qwen2.normalizer = normalizers.NFC()

    digits = pre_tokenizers.Digits(individual_digits=True)
    smollm2 = train_byte_level([digits, pre_tokenizers.ByteLevel(add_prefix_space=False)], turn_marks)

    llama2 = train_sentence_piece()
    llama2.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    llama2.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )

    mistral = train_sentence_piece()
    mistral.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    mistral.decoder = llama2.decoder

    metaspace = train_sentence_piece()
    metaspace.pre_tokenizer = pre_tokenizers.Metaspace()
    metaspace.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])

    turns = {"eos_token": "<|im_end|>", "chat_template": TURN_TEMPLATE}
    brackets = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": BRACKET_TEMPLATE}
    return {
        "llama3": (llama3, {"bos_token": marks[0], "eos_token": marks[-1], "chat_template": HEADER_TEMPLATE}),
        "qwen2": (qwen2, turns),
        "smollm2": (smollm2, turns),
        "llama2": (llama2, brackets),
        "mistral": (mistral, brackets),
        "metaspace": (metaspace, brackets),
    }


def write_tokenizer(name, tokenizer, config):
    assert tokenizer.get_vocab_size() == VOCAB_SIZE
    folder = FIXTURES / "tokenizers" / name
    write_json(folder / "tokenizer.json", json.loads(tokenizer.to_str()))
    write_json(folder / "tokenizer_config.json", config)
    reference = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), **config)
    cases = []
    for text in TEXTS:
        ids = reference.encode(text)
        bare_ids = reference.encode(text, add_special_tokens=False)
        cases.append({"text": text, "ids": ids, "bareIds": bare_ids, "decoded": tokenizer.decode(ids)})
    chat_ids = reference.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    expected = {"eosTokenId": reference.eos_token_id, "cases": cases, "messages": MESSAGES, "chatIds": chat_ids}
    write_json(folder / "expected.json", expected)


# Models

CONTEXT = 600
# Both sides of the edges of blocks, windows and 256-token attention segments.
POSITIONS = [0, 1, 2, 15, 16, 31, 32, 33, 69, 70, 71, 99, 100, 101, 180, 255, 256, 257, 299, 300, 400, 511, 512, 599]
# The random bits in a value: as many as leave it exact in that format.
VALUE_BITS = {"BF16": 7, "F16": 10, "F32": 23}
TORCH_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


@dataclass
class Case:
    model_type: str
    dtype: str
    tokenizer: str
    settings: dict = field(default_factory=dict)
    shard_size: str = "1GB"
    # Spell rope and the dtype as transformers 4 did.
    old_spelling: bool = False
    # Save the decoder without its head, which also drops the prefix of its tensors' names.
    bare: bool = False
    # A quantization_config, by which the layers' matrices are packed in 4 bits.
    packing: dict = None


LLAMA = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
}
GPT2 = {"vocab_size": 503, "n_embd": 128, "n_layer": 2, "n_head": 2, "n_positions": 640}


def rope(kind, theta, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **more}}


def llama3_rope(factor, original):
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": original}
    return rope("llama3", 500000.0, factor=factor, **bands)


# Eight ranks can share these, and each then holds a copy of a KV head.
EIGHT_HEADS = {"hidden_size": 64, "num_attention_heads": 8, "head_dim": 16}
# Small, since packed matrices are stored whole.
PACKED = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "num_hidden_layers": 1}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False}

CASES = {
    "llama2": Case("llama", "F16", "llama2", {"num_attention_heads": 2}, old_spelling=True),
    "llama3": Case(
        "llama",
        "BF16",
        "llama3",
        {"hidden_size": 64, "intermediate_size": 136, "tie_word_embeddings": True, "max_position_embeddings": 8192}
        | llama3_rope(8.0, 256),
        old_spelling=True,
    ),
    "llama-biases": Case("llama", "F32", "smollm2", {"attention_bias": True, "mlp_bias": True}, shard_size="500KB"),
    "llama-linear": Case("llama", "F32", "llama2", rope("linear", 20000.0, factor=3.0), old_spelling=True),
    "llama-yarn": Case(
        "llama", "F32", "llama3", rope("yarn", 10000.0, factor=8.0, original_max_position_embeddings=256)
    ),
    "mistral": Case(
        "mistral", "BF16", "mistral", {"sliding_window": 100, "num_key_value_heads": 1}, shard_size="200KB"
    ),
    "qwen2": Case(
        "qwen2",
        "F32",
        "qwen2",
        {"vocab_size": 523, "num_hidden_layers": 3, "num_attention_heads": 7, "num_key_value_heads": 1}
        | {"use_sliding_window": True, "sliding_window": 300, "max_window_layers": 1}
        | rope("default", 1e6),
    ),
    "qwen3": Case(
        "qwen3",
        "BF16",
        "qwen2",
        {"vocab_size": 512, "head_dim": 128, "tie_word_embeddings": True, "rms_norm_eps": 1e-6} | rope("default", 1e6),
    ),
    "internlm2": Case(
        "internlm2",
        "F16",
        "llama2",
        {"hidden_size": 384, "num_attention_heads": 6, "attention_bias": True} | rope("dynamic", 1e6, factor=2.0),
        old_spelling=True,
    ),
    "gpt2": Case("gpt2", "F32", "smollm2", bare=True),
    "gpt2-prefixed": Case("gpt2", "F16", "smollm2", {"n_inner": 200}),
    "llama-ranks": Case("llama", "F32", "smollm2", EIGHT_HEADS | {"attention_bias": True, "mlp_bias": True}),
    "mixtral": Case("mixtral", "F32", "mistral", EIGHT_HEADS | {"intermediate_size": 72, "num_local_experts": 4}),
    "qwen3-moe": Case(
        "qwen3_moe",
        "F32",
        "qwen2",
        EIGHT_HEADS
        | {"num_hidden_layers": 3, "mlp_only_layers": [1], "moe_intermediate_size": 40}
        | {"num_experts": 10, "num_experts_per_tok": 3, "norm_topk_prob": False},
    ),
    "qwen2-awq": Case("qwen2", "F16", "qwen2", PACKED, packing=AWQ),
    "internlm2-awq": Case("internlm2", "F16", "llama2", PACKED | {"head_dim": 16}, old_spelling=True, packing=AWQ),
    "llama-gptq": Case("llama", "F16", "llama2", PACKED, packing=GPTQ),
    "llama-gptq-reordered": Case("llama", "F16", "llama2", PACKED, packing=GPTQ | {"sym": True, "desc_act": True}),
    "qwen3-moe-gptq": Case(
        "qwen3_moe",
        "F16",
        "qwen2",
        PACKED | {"moe_intermediate_size": 64, "num_experts": 3, "num_experts_per_tok": 3, "norm_topk_prob": True},
        packing=GPTQ | {"group_size": -1},
    ),
}


def random_words(seed, count):
    """32-bit words, each a function of the seed and its index alone."""
    words = np.arange(count, dtype=np.uint32) * np.uint32(0x9E3779B1) + np.uint32(seed)
    words = (words ^ (words >> 16)) * np.uint32(0x85EBCA6B)
    words = (words ^ (words >> 13)) * np.uint32(0xC2B2AE35)
    return words ^ (words >> 16)


def value_range(name, shape, transposed):
    """Wide enough that attention is sharp, and that each norm and bias matters. Bounds are exact in every format."""
    if len(shape) == 1:
        if name.endswith(".bias"):
            return -0.5, 0.5
        return (1, 2) if "q_norm" in name or "k_norm" in name else (0.5, 1.5)
    if any(part in name for part in ("embed", "wte", "wpe")):
        return -0.5, 0.5
    bound = 2.0 ** round(math.log2(3 / math.sqrt(shape[0] if transposed else shape[1])))
    return -bound, bound


def make_values(tensor):
    bits = VALUE_BITS[tensor["dtype"]]
    fractions = (random_words(tensor["seed"], math.prod(tensor["shape"])) >> (32 - bits)) / 2**bits
    exact = torch.from_numpy(tensor["low"] + (tensor["high"] - tensor["low"]) * fractions).reshape(tensor["shape"])
    values = exact.to(TORCH_DTYPES[tensor["dtype"]])
    assert torch.equal(values.double(), exact)
    return values


def list_tensors(folder):
    """Gives the file, name and shape of each tensor saved in the folder."""
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.keys():
                yield path.name, name, file.get_slice(name).get_shape()


def respell(config):
    parameters = config.pop("rope_parameters")
    config["rope_theta"] = parameters.pop("rope_theta")
    config["torch_dtype"] = config.pop("dtype")
    if parameters["rope_type"] in ("linear", "dynamic"):
        parameters["type"] = parameters.pop("rope_type")
    config["rope_scaling"] = None if parameters.get("rope_type") == "default" else parameters


# transformers has no InternLM2, whose arithmetic is Llama's. Its checkpoint is made under its own names, and
# converted to a Llama for the expected values.
INTERNLM2_NAMES = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attention.wqkv",
    "self_attn.k_proj": "attention.wqkv",
    "self_attn.v_proj": "attention.wqkv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
}


def internlm2_name(llama_name):
    for llama_part, part in INTERNLM2_NAMES.items():
        llama_name = llama_name.replace(llama_part, part)
    return llama_name


def internlm2_layout(llama_layout):
    merged = {}
    for file, llama_name, (rows, *columns) in llama_layout:
        key = (file, internlm2_name(llama_name))
        merged[key] = [merged.get(key, [0])[0] + rows, *columns]
    return [(file, name, shape) for (file, name), shape in merged.items()]


def llama_tensor_from_internlm2(llama_name, values, config):
    tensor = values[internlm2_name(llama_name)]
    for projection, heads in (("q_proj", slice(0, -2)), ("k_proj", slice(-2, -1)), ("v_proj", slice(-1, None))):
        if projection in llama_name:
            groups = tensor.unflatten(0, (config["num_key_value_heads"], -1, config["head_dim"]))
            return groups[:, heads].flatten(0, 2).clone()
    return tensor


def internlm2_config(llama_config):
    kept = {key: value for key, value in llama_config.items() if key not in ("attention_bias", "mlp_bias", "head_dim")}
    own = {"model_type": "internlm2", "architectures": ["InternLM2ForCausalLM"], "bias": llama_config["attention_bias"]}
    return kept | own


def save_skeleton(case, eos_token_id, folder):
    """Lets transformers decide the config's keys, the tensors' names and shapes, and the shards."""
    settings = (GPT2 if case.model_type == "gpt2" else LLAMA) | case.settings
    model_type = "llama" if case.model_type == "internlm2" else case.model_type
    config = AutoConfig.for_model(model_type, **settings, bos_token_id=None, eos_token_id=eos_token_id)
    model = AutoModelForCausalLM.from_config(config, dtype=TORCH_DTYPES[case.dtype])
    (model.base_model if case.bare else model).save_pretrained(folder, max_shard_size=case.shard_size)
    saved = json.loads((folder / "config.json").read_text()) | {"architectures": [type(model).__name__]}
    if case.old_spelling:
        respell(saved)
    write_json(folder / "config.json", saved)
    return saved


def is_layer_matrix(tensor):
    return ".layers." in tensor["name"] and len(tensor["shape"]) == 2 and not tensor["name"].endswith(".gate.weight")


def stored_tensor(matrix, suffix, values):
    return {
        "name": matrix["name"].removesuffix("weight") + suffix,
        "file": matrix["file"],
        "dtype": {torch.int32: "I32", torch.float16: "F16"}[values.dtype],
        "shape": list(values.shape),
        "base64": base64.b64encode(values.contiguous().numpy().tobytes()).decode(),
    }


def write_model(name, case, eos_token_id, folder):
    config = save_skeleton(case, eos_token_id, folder)
    layout = list(list_tensors(folder))
    is_internlm2 = case.model_type == "internlm2"

    tensors = []
    for file, tensor_name, shape in internlm2_layout(layout) if is_internlm2 else layout:
        low, high = value_range(tensor_name, shape, transposed=case.model_type == "gpt2")
        seed = zlib.crc32(f"{name}/{tensor_name}".encode())
        tensors.append(dict(name=tensor_name, file=file, dtype=case.dtype, shape=shape, seed=seed, low=low, high=high))
    values = {tensor["name"]: make_values(tensor) for tensor in tensors}
    if case.packing:
        # transformers gets each matrix as its format's library reads it back.
        for tensor in [tensor for tensor in tensors if is_layer_matrix(tensor)]:
            stored, values[tensor["name"]] = pack(values[tensor["name"]].float(), case.packing)
            tensors.remove(tensor)
            tensors += [stored_tensor(tensor, suffix, part) for suffix, part in stored.items()]
    if is_internlm2:
        values = {llama_name: llama_tensor_from_internlm2(llama_name, values, config) for _, llama_name, _ in layout}
    for shard in {file for file, _, _ in layout}:
        save_file({key: values[key] for file, key, _ in layout if file == shard}, folder / shard, {"format": "pt"})

    model, loading = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(loading.values()), loading
    tokens = (random_words(zlib.crc32(name.encode()), CONTEXT) % config["vocab_size"]).tolist()
    with torch.no_grad():
        logprobs = model(torch.tensor([tokens])).logits[0, POSITIONS].log_softmax(-1)

    fixture = {
        "config": (internlm2_config(config) if is_internlm2 else config)
        | ({"quantization_config": case.packing} if case.packing else {}),
        "tokenizer": case.tokenizer,
        "tensors": tensors,
        "tokens": tokens,
        "positions": POSITIONS,
    }
    write_json(FIXTURES / "models" / f"{name}.json", fixture)
    logprobs.numpy().astype("<f4").tofile(FIXTURES / "models" / f"{name}.logprobs.f32")


# Rope at the sizes of published models, where a short context would not show a frequency's last bits.

ROPE_CASES = [
    {"head_dim": 64} | rope("default", 100000.0),
    {"head_dim": 80} | rope("linear", 10000.0, factor=2.5),
    {"head_dim": 128} | rope("dynamic", 1e6, factor=2.0),
    {"head_dim": 128} | llama3_rope(8.0, 8192),
    {"head_dim": 64} | llama3_rope(32.0, 8192),
    {"head_dim": 128} | rope("yarn", 1e6, factor=4.0, original_max_position_embeddings=32768),
    {"head_dim": 64}
    | rope("yarn", 150000.0, factor=32.0, original_max_position_embeddings=4096, beta_fast=24.0, truncate=False),
    {"head_dim": 64}
    | rope("yarn", 10000.0, factor=32.0, original_max_position_embeddings=4096, mscale=1.0, mscale_all_dim=0.7),
]


def write_ropes():
    ropes = []
    for case in ROPE_CASES:
        settings = {"max_position_embeddings": 131072} | case
        config = AutoConfig.for_model("llama", **json.loads(json.dumps(settings)))
        embedding = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)
        ropes.append(dict(config=settings, frequencies=embedding.inv_freq.tolist(), scale=embedding.attention_scaling))
    write_json(FIXTURES / "ropes.json", ropes)


def main():
    transformers.logging.disable_progress_bar()
    trained = train_tokenizers()
    for name, (tokenizer, config) in trained.items():
        write_tokenizer(name, tokenizer, config)
    for name in sys.argv[1:] or CASES:
        case = CASES[name]
        tokenizer, config = trained[case.tokenizer]
        with tempfile.TemporaryDirectory() as folder:
            write_model(name, case, tokenizer.token_to_id(config["eos_token"]), Path(folder))
    write_ropes()


if __name__ == "__main__":
    main()
