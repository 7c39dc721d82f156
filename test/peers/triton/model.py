"""A model for Triton's Python backend. It answers with `max_tokens` words, one every 20 ms."""

import json
import threading
import time

import numpy as np
import triton_python_backend_utils as pb

GAP_S = 0.02


def read(request, name, default=None):
    tensor = pb.get_input_tensor_by_name(request, name)
    value = default if tensor is None else tensor.as_numpy().ravel().tolist()[0]
    return value.decode() if isinstance(value, bytes) else value


def respond(request, text, tokens, finished):
    outputs = [pb.Tensor("text_output", np.array([text.encode()], dtype=object))]
    if read(request, "return_num_output_tokens"):
        outputs.append(pb.Tensor("num_output_tokens", np.array([tokens], dtype=np.uint32)))
    if read(request, "return_num_input_tokens"):
        outputs.append(pb.Tensor("num_input_tokens", np.array([7], dtype=np.uint32)))
    if read(request, "return_finish_reason"):
        outputs.append(pb.Tensor("finish_reason", np.array([b"length" if finished else b"None"], dtype=object)))
    return pb.InferenceResponse(outputs)


def responses(request):
    count = read(request, "max_tokens") or json.loads(read(request, "sampling_parameters"))["max_tokens"]
    prompt = read(request, "text_input") or read(request, "prompt")
    if not read(request, "stream"):
        time.sleep(GAP_S * count)
        yield respond(request, ("" if read(request, "exclude_input_in_output") else prompt) + " word" * count, count, True)
        return
    for index in range(count):
        time.sleep(GAP_S)
        if index == 3 and prompt == "Fail":
            yield pb.InferenceResponse(error=pb.TritonError("The model gave up."))
            return
        yield respond(request, " word", 1, index == count - 1)


def send_all(request, sender):
    for response in responses(request):
        sender.send(response)
    sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


class TritonPythonModel:
    def initialize(self, args):
        self.decoupled = pb.using_decoupled_model_transaction_policy(json.loads(args["model_config"]))
        # TensorRT-LLM's BLS model also stays in `execute` until its request ends.
        self.blocks = args["model_name"] == "tensorrt_llm_bls"

    def execute(self, requests):
        if not self.decoupled:
            refusal = pb.InferenceResponse(error=pb.TritonError("Streaming needs a decoupled model."))
            return [refusal if read(request, "stream") else next(responses(request)) for request in requests]
        for request in requests:
            thread = threading.Thread(target=send_all, args=(request, request.get_response_sender()), daemon=True)
            thread.start()
            if self.blocks:
                thread.join()
