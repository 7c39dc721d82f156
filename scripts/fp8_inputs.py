"""Makes a transformers model round its activations as the FP8 GEMMs of a GPU do."""

import torch


def round_inputs_to_fp8(model):
    """Dynamic per-token quantization of the inputs of every layer's matrices."""

    def round_input(_, arguments):
        rows = arguments[0].float()
        scales = rows.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
        return ((rows / scales).to(torch.float8_e4m3fn).float() * scales).to(arguments[0].dtype)

    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(round_input)
