"""NVIDIA's tritonclient, sending what TensorRT-LLM's clients send: tritonclient_peer.py JOB ARGUMENT..."""

import json
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

KEY = {"authorization": "Bearer secret"}


def inputs(wire, prompts, max_tokens, stream=False, raw=True, table=None, **more):
    values = {
        "max_tokens": (max_tokens, np.int32), "stream": (stream, bool), "exclude_input_in_output": (True, bool),
        "bad_words": ("", object), "stop_words": ("", object), "beam_width": (1, np.int32),
        "top_k": (0, np.int32), "top_p": (0, np.float32), "temperature": (1, np.float32), "random_seed": (0, np.uint64),
        **more,
    }
    arrays = {name: np.full((len(prompts), 1), value, type) for name, (value, type) in values.items()}
    arrays["text_input"] = np.array([[prompt] for prompt in prompts], object)
    if table is not None:
        arrays["prompt_embedding_table"] = np.array([table] * len(prompts), np.float16)
    return [
        wire.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
        .set_data_from_numpy(array, **({} if raw else {"binary_data": False}))
        for name, array in arrays.items()
    ]


def texts(result):
    return [text if isinstance(text, str) else text.decode() for text in result.as_numpy("text_output")]


def stream(host, prompt, max_tokens, before_sending=lambda: None, **more):
    """Each response's time, text and count of tokens."""
    heard, responses = queue.Queue(), []
    with tritonclient.grpc.InferenceServerClient(host) as client:
        client.start_stream(lambda result, error: heard.put((time.monotonic(), result, error)), headers=KEY)
        assert client.is_model_ready("tensorrt_llm_bls")
        before_sending()
        request = inputs(tritonclient.grpc, [prompt], max_tokens, True, return_num_output_tokens=(True, bool), **more)
        client.async_stream_infer("tensorrt_llm_bls", request, enable_empty_final_response=True)
        while True:
            at, result, error = heard.get(timeout=300)
            if error:
                raise error
            responses.append((at, texts(result)[0], int(result.as_numpy("num_output_tokens")[0][0])))
            if result.get_response().parameters["triton_final_response"].bool_param:
                return responses


def crowd(host, clients, max_tokens):
    together = threading.Barrier(int(clients), timeout=300)

    def one(index):
        responses = stream(host, f"Client {index} asks", int(max_tokens), together.wait, end_id=(-1, np.int32))
        return {"first": responses[0][0], "last": responses[-1][0], "tokens": sum(count for *_, count in responses)}

    with ThreadPoolExecutor(int(clients)) as pool:
        return list(pool.map(one, range(int(clients))))


def failure(call):
    try:
        call()
    except InferenceServerException as error:
        return f"{error.status()}: {error.message()}"


def calls(name, host, *prompts):
    wire = getattr(tritonclient, name)
    as_json = {"as_json": True} if name == "grpc" else {}
    client = wire.InferenceServerClient(host)

    def infer(request=inputs(wire, prompts, 12), model="ensemble", headers=KEY, **options):
        return client.infer(model, request, headers=dict(headers), **options)

    scored = infer(inputs(wire, prompts[:1], 12, return_log_probs=(True, bool)))
    config = client.get_model_config("ensemble", headers=KEY, **as_json)
    heard = {
        "ready": [client.is_server_live(), client.is_server_ready(), *map(client.is_model_ready, ["ensemble", "other"])],
        "server": client.get_server_metadata(headers=KEY, **as_json)["name"],
        "input": client.get_model_metadata("ensemble", headers=KEY, **as_json)["inputs"][0]["name"],
        "decoupled": config.get("config", config)["model_transaction_policy"]["decoupled"],
        "logprobs": scored.as_numpy("output_log_probs").tolist(),
        "batches": [texts(infer()), texts(infer(outputs=[wire.InferRequestedOutput("text_output")]))],
        "keyless": failure(lambda: infer(headers={})),
        "unknownModel": failure(lambda: infer(model="other")),
        "unsupported": failure(lambda: infer(inputs(wire, prompts, 12, lora_task_id=(1, np.uint64)))),
    }
    if name == "grpc":
        heard["batches"] += [
            texts(infer(compression_algorithm="gzip")),
            ["".join(text for _, text, _ in stream(host, prompt, 12)) for prompt in prompts],
        ]
    else:
        as_text = [wire.InferRequestedOutput("text_output", binary_data=False)]
        heard["batches"] += [
            texts(infer(request_compression_algorithm="deflate", response_compression_algorithm="gzip")),
            texts(infer(inputs(wire, prompts, 12, raw=False), outputs=as_text)),
        ]
    client.close()
    return heard


def controls(name, host, table, end_id, *prompts):
    """Every generation control at once."""
    wire, table = getattr(tritonclient, name), json.loads(table)
    request = inputs(
        wire, prompts, 10, table=table, prompt_vocab_size=(len(table), np.int32),
        beam_width=(3, np.int32), length_penalty=(0.5, np.float32), repetition_penalty=(1.25, np.float32),
        bad_words=("zz", object), embedding_bias_words=("zq", object), embedding_bias_weights=(6, np.float32),
        min_length=(3, np.int32), end_id=(int(end_id), np.int32), pad_id=(0, np.int32), return_log_probs=(True, bool),
    )
    with wire.InferenceServerClient(host) as client:
        result = client.infer("ensemble", request, headers=dict(KEY))
    return {"texts": texts(result), **{key: result.as_numpy(key).tolist() for key in ["cum_log_probs", "output_log_probs"]}}


print(json.dumps({"crowd": crowd, "controls": controls, "calls": calls}[sys.argv[1]](*sys.argv[2:])))
