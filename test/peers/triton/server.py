"""Becomes Triton's own server, from nvidia-pytriton: server.py FOLDER HTTP_PORT GRPC_PORT."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path

folder, http_port, grpc_port = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
triton = Path(importlib.util.find_spec("pytriton").origin).parent / "tritonserver"

# The inputs of TensorRT-LLM 0.5, of 0.19, and of the vLLM backend. A name that ends in _ is optional.
OLD = dict(
    max_tokens="UINT32", bad_words="STRING", stop_words="STRING",
    end_id_="UINT32", min_length_="UINT32", top_k_="UINT32", temperature_="FP32", stream_="BOOL",
)
NEW = dict(
    max_tokens="INT32", end_id_="INT32", min_length_="INT32", top_k_="INT32", top_p_="FP32", temperature_="FP32",
    random_seed_="UINT64", stop_words_="STRING", stream_="BOOL", exclude_input_in_output_="BOOL",
)
VLLM = dict(
    sampling_parameters_="STRING", stream_="BOOL", exclude_input_in_output_="BOOL",
    return_finish_reason_="BOOL", return_num_input_tokens_="BOOL", return_num_output_tokens_="BOOL",
)
COUNTS = dict(finish_reason="STRING", num_input_tokens="UINT32", num_output_tokens="UINT32")


def tensors(kind, **types):
    return "".join(
        f'{kind} {{ name: "{name.rstrip("_")}" data_type: TYPE_{type} dims: {-1 if "_words" in name else 1} '
        f'{"optional: true" if name.endswith("_") else ""} }}\n'
        for name, type in types.items()
    )


def write(name, config, batch):
    model = folder / "models" / name
    (model / "1").mkdir(parents=True)
    (model / "config.pbtxt").write_text(f"max_batch_size: {batch}\n" + tensors("output", text_output="STRING") + config)
    return model / "1"


def python_model(name, inputs, decoupled=True, batch=8, outputs={}, text="text_input"):
    config = f"""backend: "python"
instance_group {{ kind: KIND_CPU count: 1 }}
model_transaction_policy {{ decoupled: {str(decoupled).lower()} }}
{tensors("input", **{text: "STRING"}, **inputs)}{tensors("output", **outputs)}"""
    shutil.copy(Path(__file__).with_name("model.py"), write(name, config, batch))


def ensemble(name, inputs, decoupled):
    """As in TensorRT-LLM's, the part that generates has no text_input of its own."""
    python_model(f"{name}_part", inputs, decoupled, text="prompt")
    sources = {"prompt": "text_input", **{name.rstrip("_"): name.rstrip("_") for name in inputs}}
    maps = " ".join(f'input_map {{ key: "{key}" value: "{value}" }}' for key, value in sources.items())
    config = f"""platform: "ensemble"
{tensors("input", text_input="STRING", **inputs)}
ensemble_scheduling {{ step {{
  model_name: "{name}_part" model_version: -1 {maps} output_map {{ key: "text_output" value: "text_output" }}
}} }}"""
    write(name, config, 8)


ensemble("ensemble", NEW, decoupled=True)
ensemble("old_unstreamed", OLD, decoupled=False)
python_model("tensorrt_llm_bls", NEW)
python_model("vllm_model", VLLM, batch=0, outputs=COUNTS)

backend = folder / "backends" / "python"
backend.mkdir(parents=True)
for file in [*triton.glob("backends/python/*"), *triton.glob(f"python_backend_stubs/{sysconfig.get_python_version()}/*")]:
    (backend / file.name).symlink_to(file)

# The backend embeds the Python that it finds on the path.
os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
os.environ["LD_LIBRARY_PATH"] = sysconfig.get_config_var("LIBDIR")
os.execl(
    triton / "bin" / "tritonserver", "tritonserver",
    f"--model-repository={folder / 'models'}", f"--backend-directory={backend.parent}",
    "--http-address=127.0.0.1", f"--http-port={http_port}", "--grpc-address=127.0.0.1", f"--grpc-port={grpc_port}",
    "--allow-metrics=false", "--exit-timeout-secs=1",
)
