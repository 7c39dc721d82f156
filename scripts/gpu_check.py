"""The stages of the GPU check that need torch: `gpu_check.py FOLDER TASK`. Metrics are printed as JSON lines."""

import json
import math
import statistics
import struct
import sys
import time
import traceback
import zlib
from pathlib import Path

import torch
from fp8_inputs import round_inputs_to_fp8
from safetensors.torch import save_file
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.utils import logging

FOLDER = Path(sys.argv[1])
JOB = json.loads((FOLDER / "job.json").read_text())
DEVICE = torch.device(JOB["device"])
# The engine may be this many times as far from f32 as transformers is, in the checkpoint's own format.
TOLERANCE_FACTOR = 3
IMAGE_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
PATCH_SIZE = 16


def report(**metrics):
    # JSON has no NaN.
    print(json.dumps({name: value if math.isfinite(value) else None for name, value in metrics.items()}))


def auto_class(config):
    return AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM


def random_model(config):
    settings = {key: value for key, value in config.items() if key != "quantization_config"}
    dtype = getattr(torch, settings.pop("dtype"))
    with DEVICE:
        return auto_class(config).from_config(AutoConfig.for_model(**settings), dtype=dtype).eval()


def randomize(model):
    """transformers' own initial weights leave attention flat, norms at one and biases at zero, which hides faults."""
    for path, module in model.named_modules():
        for kind, values in module.named_parameters(recurse=False):
            if kind == "A_log":
                values.normal_(-3, 1)  # the state then remembers tens of tokens
            elif values.dim() == 1:
                values += 0.2 * torch.randn_like(values)
            else:
                inputs = values.shape[0] if type(module).__name__ == "Conv1D" else values.shape[-1]
                values.normal_(0, 1.3 / math.sqrt(values[0].numel() if values.dim() > 3 else inputs))
            if path.endswith("k_norm") and model.config.model_type == "gemma4_text":
                values /= 10  # it does not scale its scores


def random_fp8(rows, columns, settings):
    """Gives the tensors of a matrix, scaled by row or in blocks of 128, and its values."""
    codes = (100 * torch.randn(rows, columns)).clamp(-448, 448).to(torch.float8_e4m3fn)
    if "weight_block_size" not in settings:
        scales = (0.5 + torch.rand(rows, 1)) / (80 * math.sqrt(columns))
        return {"weight": codes, "weight_scale": scales}, codes.float() * scales
    scales = (0.5 + torch.rand(math.ceil(rows / 128), columns // 128)) / (80 * math.sqrt(columns))
    values = codes.float() * scales.repeat_interleave(128, 0)[:rows].repeat_interleave(128, 1)
    return {"weight": codes, "weight_scale_inv": scales}, values


def random_awq(rows, columns, settings):
    def pack(nibbles):
        interleaved = nibbles.view(len(nibbles), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return (interleaved << 4 * torch.arange(8)).sum(-1).to(torch.int32)

    size = settings["group_size"]
    codes, zeros = torch.randint(16, (columns, rows)), torch.randint(6, 10, (columns // size, rows))
    scales = ((0.5 + torch.rand(zeros.shape)) / (4 * math.sqrt(columns))).half()
    values = (codes - zeros.repeat_interleave(size, 0)) * scales.float().repeat_interleave(size, 0)
    return {"qweight": pack(codes), "qzeros": pack(zeros), "scales": scales}, values.T


def random_nvfp4(rows, columns, _):
    codes = torch.randint(16, (rows, columns), dtype=torch.uint8)
    scales = (100 + 300 * torch.rand(rows, columns // 16)).to(torch.float8_e4m3fn)
    scale = torch.tensor(1 / (600 * math.sqrt(columns)))
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([sizes, -sizes])[codes.long()] * scales.float().repeat_interleave(16, 1) * scale
    return {"weight": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": scales, "weight_scale_2": scale}, values


def save_quantized(model, name, settings):
    """transformers gets the same values in f32, from a folder of its own."""
    tensors = {key: values.to("cpu", copy=True) for key, values in model.state_dict().items()}
    model.config.save_pretrained(FOLDER / name)
    path = FOLDER / name / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))
    make_matrix = {"fp8": random_fp8, "awq": random_awq, "modelopt": random_nvfp4}[settings["quant_method"]]
    for key, weight in model.float().named_parameters():
        if ".layers." in key and weight.dim() == 2:
            parts, values = make_matrix(*weight.shape, settings)
            weight.copy_(values)
            del tensors[key]
            tensors |= {key.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
    save_file(tensors, FOLDER / name / "model.safetensors", {"format": "pt"})
    model.save_pretrained(FOLDER / name / "dequantized")


def make_pixels():
    size = JOB["logits"]["image"]
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (size["height"], size["width"], 3), dtype=torch.uint8, generator=generator)


def encode_png(pixels):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">2I5B", pixels.shape[1], pixels.shape[0], 8, 2, 0, 0, 0)
    lines = zlib.compress(b"".join(bytes([0, *line.flatten().tolist()]) for line in pixels))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", lines) + chunk(b"IEND", b"")


def save_image_files(folder):
    """An image, and Qwen's processor with a chat template that puts it before the text."""
    processor = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "patch_size": PATCH_SIZE,
        "size": {"shortest_edge": 32**2, "longest_edge": 1024**2},
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    template = "<|vision_start|><|image_pad|><|vision_end|>{{ messages[0].content[1].text }}"
    (folder / "chat_template.jinja").write_text(template)
    (folder / "image.png").write_bytes(encode_png(make_pixels()))


def save_checkpoint(name, config):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([], show_progress=False)
    model = random_model(config)
    randomize(model)
    (FOLDER / name).mkdir()
    if "vision_config" in config:
        tokenizer.add_special_tokens(IMAGE_TOKENS)
        model.lm_head.weight[config["image_token_id"]] = 0  # transformers cannot score an answer that has one
        save_image_files(FOLDER / name)
    if "quantization_config" in config:
        save_quantized(model, name, config["quantization_config"])
    else:
        model.save_pretrained(FOLDER / name)
    tokenizer.save(str(FOLDER / name / "tokenizer.json"))


def checkpoints():
    """A model that this transformers cannot make fails only its own generation, which then finds no checkpoint."""
    for name, config in JOB["logits"]["checkpoints"].items():
        try:
            save_checkpoint(name, config)
        except Exception:
            print(f"{name} was not made:\n{traceback.format_exc()}", file=sys.stderr)


def largest(differences):
    """The largest absolute value. A NaN propagates, and so fails every comparison."""
    return torch.cat(differences).abs().max().item()


def make_image_inputs(model, text, answer):
    """What Qwen's processor would give, without the libraries that it needs."""
    pixels = make_pixels().to(DEVICE) / 127.5 - 1
    rows, columns = (side // PATCH_SIZE for side in pixels.shape[:2])
    # Patches go by blocks of 2 x 2. Each is by channel, frame, y and x, with the image as both frames.
    blocks = pixels.view(rows // 2, 2, PATCH_SIZE, columns // 2, 2, PATCH_SIZE, 3).permute(0, 3, 1, 4, 6, 2, 5)
    patches = torch.stack([blocks, blocks], dim=5).reshape(rows * columns, -1)
    prompt = f"<|vision_start|>{'<|image_pad|>' * (rows * columns // 4)}<|vision_end|>{text}"
    tokenizer = Tokenizer.from_file(str(Path(model.name_or_path) / "tokenizer.json"))
    tokens = torch.tensor([tokenizer.encode(prompt).ids + answer], device=DEVICE)
    return {
        "input_ids": tokens,
        "mm_token_type_ids": (tokens == model.config.image_token_id).int(),
        "pixel_values": patches.to(model.dtype),
        "image_grid_thw": torch.tensor([[1, rows, columns]], device=DEVICE),
    }


def make_inputs(model, request):
    answer = [step["tokenId"] for step in request["steps"][:-1]]
    if "text" in request:
        return make_image_inputs(model, request["text"], answer)
    tokens = torch.tensor([request["prompt"] + answer], device=DEVICE)
    if "table" not in request:
        return {"input_ids": tokens}
    own = model.get_input_embeddings().weight
    return {"inputs_embeds": torch.cat([own, own.new_tensor(request["table"])])[tokens]}


def predict(model, request):
    """The log-probabilities of the tokens that the engine reported, given the tokens that it chose."""
    steps = request["steps"]
    rows = model(**make_inputs(model, request), logits_to_keep=len(steps)).logits[0].float().log_softmax(-1).cpu()
    # transformers' own top k comes second, so that a likely token that the engine left out shows as an error.
    return torch.cat([rows.gather(1, gather_top(request, "tokenId")), rows.topk(len(steps[0]["top"])).values]).flatten()


def gather_top(request, field):
    return torch.tensor([[entry[field] for entry in step["top"]] for step in request["steps"]])


def loop_differences(eager, overlapped):
    """Stops where the two loops sample different tokens, which a near tie allows."""
    for one, other in zip(eager["steps"], overlapped["steps"], strict=True):
        yield torch.tensor([a["logprob"] - b["logprob"] for a, b in zip(one["top"], other["top"], strict=True)])
        if one["tokenId"] != other["tokenId"]:
            return


def chosen_from_top(request):
    """A request with a logit bias has no top k."""
    top_k = request.get("topK")
    return top_k is None or all(step["logprob"] >= step["top"][top_k - 1]["logprob"] for step in request["steps"])


def compare_checkpoint(name, loops):
    """Returns a list of the faults found."""
    config = JOB["logits"]["checkpoints"][name]
    folder = FOLDER / name / "dequantized" if "quantization_config" in config else FOLDER / name
    exact, half = [
        auto_class(config).from_pretrained(folder, dtype=dtype, experts_implementation="eager").to(DEVICE)
        for dtype in (torch.float32, getattr(torch, config["dtype"]))
    ]
    variant = JOB["logits"]["variants"].get(name, {})
    if variant.get("fp8Inputs"):
        round_inputs_to_fp8(half)
    errors, roundings = {}, []
    for loop, requests in loops.items():
        expected = [predict(exact, request) for request in requests]
        roundings += [predict(half, request) - wanted for request, wanted in zip(requests, expected)]
        reported = [gather_top(request, "logprob").flatten().repeat(2) for request in requests]
        errors[loop] = largest([got - wanted for got, wanted in zip(reported, expected)])
    errors["betweenLoops"] = largest([row for pair in zip(*loops.values()) for row in loop_differences(*pair)])
    tolerance = TOLERANCE_FACTOR * largest(roundings) + variant.get("allowance", 0)
    report(**{f"{name}.{what}": value for what, value in {**errors, "tolerance": tolerance}.items()})

    faults = [f"{what} is off by {error:.3g}" for what, error in errors.items() if not error <= tolerance]
    if not all(chosen_from_top(request) for requests in loops.values() for request in requests):
        faults.append("a token was chosen from outside its top k")
    return faults


def find_faults(name):
    path = FOLDER / f"{name}.generated.json"
    if not path.exists():
        return ["nothing was generated"]
    try:
        return compare_checkpoint(name, json.loads(path.read_text()))
    except Exception:
        return [f"it was not compared:\n{traceback.format_exc()}"]


def compare():
    """Prints each fault at once, so that running out of time loses none."""
    failed = False
    for name in JOB["logits"]["checkpoints"]:
        for fault in find_faults(name):
            print(f"{name}: {fault}", file=sys.stderr)
            failed = True
    sys.exit(int(failed))


def seconds_for(work, repeats=1):
    synchronize = torch.get_device_module(DEVICE).synchronize
    synchronize()
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize()
    return (time.perf_counter() - began) / repeats


def steady_seconds(work):
    work()
    return statistics.median(seconds_for(work, 10) for _ in range(5))


def roofline():
    """Peak bandwidth (the better of a copy and a sum) and GEMM rate. The inputs are random, since zeros run faster."""
    size, side = JOB["roofline"]["copyBytes"], JOB["roofline"]["gemmSize"]
    source = torch.rand(size // 4, device=DEVICE)
    target = torch.empty_like(source)
    copying = 2 * size / steady_seconds(lambda: target.copy_(source))
    reading = size / steady_seconds(source.sum)
    report(bytesPerS=max(copying, reading), copyBytesPerS=copying, readBytesPerS=reading)
    left, right = torch.randn(2, side, side, device=DEVICE, dtype=torch.bfloat16)
    report(gemmFlops=2 * side**3 / steady_seconds(lambda: left @ right.T))


def generate():
    """Times transformers' `generate` as people call it: one padded batch, which runs until its longest output ends."""
    model = random_model(JOB["model"])

    def seconds_to_generate(prompts, count):
        width = max(prompts)
        tokens = torch.randint(model.config.vocab_size, (len(prompts), width), device=DEVICE)
        mask = torch.tensor([[0] * (width - length) + [1] * length for length in prompts], device=DEVICE)
        settings = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        return seconds_for(lambda: model.generate(tokens, attention_mask=mask, **settings))

    prompt, output = [JOB["single"]["prompt"]], JOB["single"]["output"]
    seconds_to_generate(prompt, 4)
    first_token = min(seconds_to_generate(prompt, 1) for _ in range(3))
    report(singleTokensPerS=(output - 1) / (seconds_to_generate(prompt, output) - first_token))

    requests = JOB["offline"][: JOB["comparedRequests"]]
    prompts, outputs = [[request[part] for request in requests] for part in ("prompt", "output")]
    seconds_to_generate(prompts, 2)
    report(comparedTokensPerS=sum(outputs) / seconds_to_generate(prompts, max(outputs)))


logging.disable_progress_bar()
# PyTorch prefers cuDNN's attention on Hopper, which builds a new plan for every sequence length.
torch.backends.cuda.enable_cudnn_sdp(False)
# By default cuDNN rounds the inputs of an f32 convolution to TF32, which is as coarse as f16.
torch.backends.cudnn.allow_tf32 = False
torch.manual_seed(0)
torch.set_grad_enabled(False)
{task.__name__: task for task in (checkpoints, compare, roofline, generate)}[sys.argv[2]]()
