"""Becomes Triton's own server, from nvidia-pytriton: server.py FOLDER HTTP_PORT GRPC_PORT."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path

folder, http_port, grpc_port = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
triton = Path(importlib.util.find_spec("pytriton").origin).parent / "tritonserver"


def tensors(kind, optional=False, **types):
    flag = "optional: true" if optional else ""
    return "".join(
        f'{kind} {{ name: "{name}" data_type: TYPE_{type} dims: {-1 if name.endswith("_words") else 1} {flag} }}\n'
        for name, type in types.items()
    )


TEXT = tensors("input", text_input="STRING") + tensors("output", text_output="STRING")
# The tensors of TensorRT-LLM 0.5, of 0.19, and of the vLLM backend.
OLD = tensors("input", max_tokens="UINT32", bad_words="STRING", stop_words="STRING") + tensors(
    "input", True, end_id="UINT32", min_length="UINT32", top_k="UINT32", temperature="FP32", stream="BOOL"
)
NEW = tensors("input", max_tokens="INT32") + tensors(
    "input", True, end_id="INT32", min_length="INT32", top_k="INT32", top_p="FP32", temperature="FP32",
    random_seed="UINT64", stop_words="STRING", stream="BOOL", exclude_input_in_output="BOOL",
)
VLLM = tensors(
    "input", True, sampling_parameters="STRING", stream="BOOL", exclude_input_in_output="BOOL",
    return_finish_reason="BOOL", return_num_input_tokens="BOOL", return_num_output_tokens="BOOL",
) + tensors("output", finish_reason="STRING", num_input_tokens="UINT32", num_output_tokens="UINT32")
DECOUPLED = "model_transaction_policy { decoupled: true }\n"
BATCHED = "max_batch_size: 8\n"

for name, config in {
    "ensemble": NEW + BATCHED + DECOUPLED,
    "tensorrt_llm_bls": NEW + BATCHED + DECOUPLED,
    "vllm_model": VLLM + DECOUPLED,
    "old_unstreamed": OLD + BATCHED,
}.items():
    model = folder / "models" / name
    (model / "1").mkdir(parents=True)
    (model / "config.pbtxt").write_text('backend: "python"\ninstance_group { kind: KIND_CPU count: 1 }\n' + TEXT + config)
    shutil.copy(Path(__file__).with_name("model.py"), model / "1")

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
