import itertools

import numpy
import openvino
import openvino_genai
from drive import OPTIONS, drive


class OpenVino:
    def __init__(self):
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.cache_size = 0 if OPTIONS.get("firstToken") else 2
        scheduler.max_num_batched_tokens = OPTIONS.get("stepTokens", OPTIONS["defaultStepTokens"])
        properties = {"INFERENCE_NUM_THREADS": OPTIONS["threads"], "KV_CACHE_PRECISION": OPTIONS["cache"]}
        if OPTIONS["precision"] != "default":
            properties["INFERENCE_PRECISION_HINT"] = OPTIONS["precision"]
        self.pipeline = openvino_genai.ContinuousBatchingPipeline(OPTIONS["folder"], scheduler, "CPU", properties)
        self.ids = itertools.count()
        self.handles = {}

    def add(self, index, prompt_ids, output_tokens):
        greedy = openvino_genai.GenerationConfig(max_new_tokens=output_tokens, ignore_eos=True)
        prompt = openvino.Tensor(numpy.array([prompt_ids], dtype=numpy.int64))
        self.handles[index] = self.pipeline.add_request(next(self.ids), prompt, greedy)

    def step(self):
        self.pipeline.step()
        made = []
        for index, handle in list(self.handles.items()):
            while handle.can_read():
                made += [index for output in handle.read().values() for _ in output.generated_ids]
            if handle.get_status() != openvino_genai.GenerationStatus.RUNNING:
                del self.handles[index]
        return made


drive(OpenVino())
