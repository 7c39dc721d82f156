from drive import OPTIONS, drive
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.sampling_params import RequestOutputKind


class Vllm:
    def __init__(self):
        self.engine = LLMEngine.from_engine_args(
            EngineArgs(
                model=OPTIONS["folder"],
                dtype=OPTIONS["dtype"],
                max_model_len=8192,
                max_num_seqs=256,
                # Compiling pays later, and costs the first token dearly.
                enforce_eager=OPTIONS.get("firstToken", False),
                skip_tokenizer_init=True,
                disable_log_stats=True,
            )
        )
        self.scheduler = self.engine.engine_core.engine_core.scheduler
        self.default_step_tokens = self.scheduler.max_num_scheduled_tokens

    def limit_steps(self, tokens):
        self.scheduler.max_num_scheduled_tokens = tokens or self.default_step_tokens

    def add(self, index, prompt_ids, output_tokens):
        greedy = SamplingParams(
            temperature=0, max_tokens=output_tokens, ignore_eos=True, output_kind=RequestOutputKind.DELTA
        )
        self.engine.add_request(str(index), {"prompt_token_ids": prompt_ids}, greedy)

    def step(self):
        return [int(each.request_id) for each in self.engine.step() for _ in each.outputs[0].token_ids]


if __name__ == "__main__":
    drive(Vllm())
