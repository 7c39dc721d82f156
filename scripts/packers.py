"""Packs a matrix in 4 bits with AutoAWQ's or AutoGPTQ's own layer, and has that layer read it back."""

import importlib
import importlib.util
import sys

import torch


def import_alone(module):
    """Skips the packages' __init__ files, which need a transformers of their own day."""
    parts = module.split(".")
    for length in range(1, len(parts)):
        package = ".".join(parts[:length])
        if package not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(module)


def round_to_groups(matrix, groups, symmetric):
    """Gives the rounded matrix, and each row's scales and zeros. `groups` has each column's."""
    members = matrix[:, groups.argsort(stable=True)].unflatten(1, (int(groups.max()) + 1, -1))
    # Uneven steps and zeros, so that one read from the wrong place shows.
    jitter = torch.Generator().manual_seed(matrix.numel())
    scales = (members.abs().amax(-1) / 7 * (0.75 + torch.rand(members.shape[:2], generator=jitter) / 2)).half().float()
    zeros = torch.full_like(scales, 8) if symmetric else torch.randint(5, 11, scales.shape, generator=jitter).float()
    codes = (matrix / scales[:, groups] + zeros[:, groups]).round().clamp(0, 15)
    return (codes - zeros[:, groups]) * scales[:, groups], scales, zeros


def pack(matrix, config):
    """Gives the tensors that the library saves, by suffix, and the matrix that it computes with."""
    outputs, inputs = matrix.shape
    group_size = inputs if config["group_size"] == -1 else config["group_size"]
    groups = torch.arange(inputs) // group_size
    if config.get("desc_act"):
        # Matrices with the same inputs get the same order, as they do from calibration.
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))]
    linear = torch.nn.Linear(inputs, outputs, bias=False)
    linear.weight.data, scales, zeros = round_to_groups(matrix, groups, config.get("sym", False))

    if config["quant_method"] == "awq":
        awq = import_alone("awq.modules.linear.gemm")
        layer = awq.WQLinear_GEMM.from_linear(linear, 4, group_size, scales=scales.T, zeros=zeros.T.contiguous())
        read_back = awq.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group_size)
    else:
        gptq = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda")
        layer = gptq.QuantLinear(4, config["group_size"], inputs, outputs, bias=False)
        layer.pack(linear, scales, zeros, groups.int())
        read_back = layer(torch.eye(inputs))
    stored = {name: part.half() if part.is_floating_point() else part for name, part in layer.state_dict().items()}
    assert torch.allclose(read_back.T, linear.weight), "the library did not keep the matrix"
    return stored, read_back.T.contiguous()
