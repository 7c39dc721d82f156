from drive import OPTIONS, drive
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.sampling_params import RequestOutputKind


class Vllm:
    def __init__(self):
        self.engine = LLMEngine.from_engine_args(
            EngineArgs(
                model=OPTIONS["folder"],
                dtype=OPTIONS["dtype"],
                max_model_len=OPTIONS["longest"],
                max_num_seqs=OPTIONS["slots"],
                max_num_batched_tokens=OPTIONS.get("stepTokens"),
                # Compiling pays later, and costs the first token dearly.
                enforce_eager=OPTIONS.get("firstToken", False),
                skip_tokenizer_init=True,
                disable_log_stats=True,
            )
        )

    def add(self, index, prompt_ids, output_tokens):
        greedy = SamplingParams(
            temperature=0, max_tokens=output_tokens, ignore_eos=True, output_kind=RequestOutputKind.DELTA
        )
        self.engine.add_request(str(index), {"prompt_token_ids": prompt_ids}, greedy)

    def step(self):
        return [int(each.request_id) for each in self.engine.step() for _ in each.outputs[0].token_ids]


if __name__ == "__main__":
    drive(Vllm())
