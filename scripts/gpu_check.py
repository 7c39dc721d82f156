"""The stages of the GPU check that need torch: `gpu_check.py FOLDER TASK`. Metrics are printed as JSON lines."""

import json
import math
import statistics
import sys
import time
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

FOLDER = Path(sys.argv[1])
JOB = json.loads((FOLDER / "job.json").read_text())
DEVICE = torch.device(JOB["device"])
# The engine may be this many times as far from f32 as transformers is, in the checkpoint's own format.
TOLERANCE_FACTOR = 3


def report(**metrics):
    # JSON has no NaN.
    print(json.dumps({name: value if math.isfinite(value) else None for name, value in metrics.items()}))


def random_model(config):
    settings = dict(config)
    dtype = getattr(torch, settings.pop("dtype"))
    with DEVICE:
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings), dtype=dtype).eval()


def checkpoints():
    """transformers' own initial weights leave attention flat, norms at one and biases at zero, which hides faults."""
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([], show_progress=False)
    for name, config in JOB["logits"]["checkpoints"].items():
        model = random_model(config)
        for module in model.modules():
            for kind, values in module.named_parameters(recurse=False):
                if values.dim() == 1:
                    values.normal_(1 if kind == "weight" else 0, 0.2)
                else:
                    inputs = values.shape[0 if type(module).__name__ == "Conv1D" else -1]
                    values.normal_(0, 1.3 / math.sqrt(inputs))
        model.save_pretrained(FOLDER / name)
        tokenizer.save(str(FOLDER / name / "tokenizer.json"))


def largest(differences):
    """The largest absolute value. A NaN propagates, and so fails every comparison."""
    return torch.cat(differences).abs().max().item()


def predict(model, request):
    """The log-probabilities of the tokens that the engine reported, given the tokens that it chose."""
    steps = request["steps"]
    tokens = torch.tensor([request["prompt"] + [step["tokenId"] for step in steps[:-1]]], device=DEVICE)
    own = model.get_input_embeddings().weight
    table = torch.cat([own, own.new_tensor(request["table"])]) if "table" in request else own
    rows = model(inputs_embeds=table[tokens], logits_to_keep=len(steps)).logits[0].float().log_softmax(-1).cpu()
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
    return all(step["logprob"] >= step["top"][request["topK"] - 1]["logprob"] for step in request["steps"])


def compare_checkpoint(name, loops):
    """Returns a list of the faults found."""
    dtypes = [torch.float32, getattr(torch, JOB["logits"]["checkpoints"][name]["dtype"])]
    exact, half = [AutoModelForCausalLM.from_pretrained(FOLDER / name, dtype=dtype).to(DEVICE) for dtype in dtypes]
    errors, roundings = {}, []
    for loop, requests in loops.items():
        expected = [predict(exact, request) for request in requests]
        roundings += [predict(half, request) - wanted for request, wanted in zip(requests, expected)]
        reported = [gather_top(request, "logprob").flatten().repeat(2) for request in requests]
        errors[loop] = largest([got - wanted for got, wanted in zip(reported, expected)])
    errors["betweenLoops"] = largest([row for pair in zip(*loops.values()) for row in loop_differences(*pair)])
    tolerance = TOLERANCE_FACTOR * largest(roundings) + JOB["logits"]["variants"].get(name, {}).get("allowance", 0)
    report(**{f"{name}.{what}": value for what, value in {**errors, "tolerance": tolerance}.items()})

    faults = [f"{what} is off by {error:.3g}" for what, error in errors.items() if not error <= tolerance]
    if not all(chosen_from_top(request) for requests in loops.values() for request in requests):
        faults.append("a token was chosen from outside its top k")
    return faults


def compare():
    faults = []
    for name in JOB["logits"]["checkpoints"]:
        path = FOLDER / f"{name}.generated.json"
        found = compare_checkpoint(name, json.loads(path.read_text())) if path.exists() else ["nothing was generated"]
        faults += [f"{name}: {fault}" for fault in found]
    if faults:
        sys.exit("\n".join(faults))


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
torch.manual_seed(0)
torch.set_grad_enabled(False)
{task.__name__: task for task in (checkpoints, compare, roofline, generate)}[sys.argv[2]]()
