"""Prints, for each Weka file, the conversations that AIPerf's own loader makes of it. Its tokenizer is a stand-in."""

import json
import os
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

# AIPerf can guess at subagents that a trace does not mark. llmbench does not.
os.environ["AIPERF_DATASET_WEKA_SPLIT_FLATTENED_AGENTS"] = "false"

from aiperf.dataset.loader.weka_trace import WekaTraceLoader


def load(path):
    run = MagicMock()
    run.cfg.get_default_dataset.return_value = SimpleNamespace(model_fields_set=set())
    run.cfg.get_model_names.return_value = ["m"]
    run.cfg.phases = []
    prompts = MagicMock(_cache={}, _tokenized_corpus=list(range(4096)), _corpus_size=4096)
    prompts._hash_id_corpus_rng = SimpleNamespace(
        set_trace_id=lambda _: None, reseed_for_hash_id=lambda _: None, randrange=lambda _: 0
    )
    prompts._bpe_stable_terminator_tokens = []
    prompts.tokenizer = SimpleNamespace(decode=lambda _: "text")
    loader = WekaTraceLoader(filename=path, run=run, prompt_generator=prompts)
    return loader.convert_to_conversations(loader.load_dataset())


def describe(conversations):
    agents = {each.session_id: number for number, each in enumerate(conversations)}
    children = {branch.branch_id: branch.child_conversation_ids for branch in conversations[0].branches}
    return [
        [
            {
                "outputTokens": turn.max_tokens,
                "hitBlocks": turn.theoretical_prefix_cache_hit_blocks,
                "delayMs": turn.delay,
                "joins": sorted(agents[child] for each in turn.prerequisites for child in children[each.branch_id]),
            }
            for turn in conversation.turns
        ]
        for conversation in conversations
    ]


print(json.dumps([describe(load(path)) for path in sys.argv[1:]]))
