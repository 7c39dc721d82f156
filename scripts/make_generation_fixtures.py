"""Writes test/fixtures/generation.json: what transformers generates with beams, controls and scaled ropes.

    pip install -r scripts/requirements.txt && python scripts/make_generation_fixtures.py

It uses the models that make_fixtures.py wrote. Settings are named as in llmbench's library.
"""

import json
import zlib

import torch
from make_fixtures import FIXTURES, VOCAB_SIZE, llama3_rope, make_values, rope, value_range, write_json
from transformers import AutoConfig, AutoModelForCausalLM

BASE = json.loads((FIXTURES / "models" / "llama-biases.json").read_text())


def prompt(stream, length):
    """The twin of `fixturePrompt` in test/engine/generation-fixtures.ts."""
    return [((index + 1000 * stream) ** 2 * 2654435761 % 2**32 >> 8) % VOCAB_SIZE for index in range(length)]


def embedding_table(rows):
    """The twin of `fixtureTable`."""
    width = BASE["config"]["hidden_size"]
    return torch.arange(rows * width, dtype=torch.float64).sin().float().view(rows, width)


def empty_model(changes):
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(BASE["config"] | changes))))


def load(changes, tensors=BASE["tensors"]):
    """A fresh model each time, since a dynamic rope remembers the longest sequence that it has seen."""
    model = empty_model(changes).eval()
    model.load_state_dict({tensor["name"]: make_values(tensor) for tensor in tensors})
    model.generation_config.eos_token_id = None
    return model


def generate(model, tokens, settings, table_rows=0):
    ends = settings.get("stopTokenIds", [])
    beams = settings.get("beamWidth", 1)
    inputs = {"input_ids": torch.tensor([tokens])}
    if table_rows:
        extended = torch.cat([model.get_input_embeddings().weight, embedding_table(table_rows)])
        inputs = {"inputs_embeds": extended[inputs["input_ids"]]}
    biases = [[[int(token)], float(bias)] for token, bias in settings.get("logitBias", {}).items()]
    output = model.generate(
        **inputs,
        attention_mask=torch.ones(1, len(tokens), dtype=torch.long),
        max_new_tokens=settings["maxTokens"],
        min_new_tokens=settings.get("minTokens"),
        num_beams=beams,
        num_return_sequences=settings.get("n", 1),
        length_penalty=settings.get("lengthPenalty", 1.0),
        repetition_penalty=settings.get("repetitionPenalty", 1.0),
        bad_words_ids=settings.get("badWords"),
        sequence_bias=biases or None,
        eos_token_id=ends or None,
        pad_token_id=ends[0] if ends else None,
        return_dict_in_generate=True,
        output_scores=True,
        output_logits=True,
    )
    answers = []
    for index, row in enumerate(output.sequences[:, 0 if table_rows else len(tokens) :].tolist()):
        ids = row[: next((at + 1 for at, token in enumerate(row) if token in ends), len(row))]
        if beams > 1:
            answers.append({"tokenIds": ids, "score": round(output.sequences_scores[index].item(), 5)})
        else:
            logprobs = [round(logits[0].log_softmax(-1)[token].item(), 5) for logits, token in zip(output.logits, ids)]
            answers.append({"tokenIds": ids, "logprobs": logprobs})
    return answers


def control_cases():
    """Each control is aimed at tokens that the model gives without it."""
    model = load({})
    cases = []

    def add(name, stream, length, settings, supplied=()):
        tokens = prompt(stream, length)
        for row, position in enumerate(supplied):
            tokens[position] = VOCAB_SIZE + row
        answers = generate(model, tokens, settings, len(supplied))
        cases.append(dict(name=name, prompt=[stream, length], supplied=supplied, settings=settings, answers=answers))
        return answers[0]["tokenIds"]

    for stream, (width, length) in enumerate([(1, 9), (2, 32), (4, 21), (7, 50)]):
        plain = {"maxTokens": 24, "beamWidth": width, "n": width}
        label = "greedy" if width == 1 else f"{width} beams"
        best = add(label, stream, length, plain)
        ending = plain | {"stopTokenIds": [best[5], best[11]], "logitBias": {best[5]: 2.5, best[11]: 2.0}}
        add(f"{label}, end tokens", stream, length, ending)
        add(f"{label}, a minimum length", stream, length, ending | {"minTokens": 9})
        words = [[prompt(stream, length)[-1], best[0]], best[2:4], best[6:9], [best[1]]]
        add(f"{label}, bad words", stream, length, plain | {"badWords": words})
        add(f"{label}, late bad words", stream, length, plain | {"badWords": [best[6:9], best[12:14]]})
        add(f"{label}, a repetition penalty", stream, length, plain | {"repetitionPenalty": 1.6})
        add(f"{label}, supplied embeddings", stream, length, plain, supplied=[0, 3, 4, length - 1])
        for penalty in [0.0, -0.5, 2.0] if width > 1 else []:
            add(f"{label}, a length penalty of {penalty}", stream, length, ending | {"lengthPenalty": penalty})
        everything = {"minTokens": 4, "badWords": words, "repetitionPenalty": 1.3, "n": min(width, 2)}
        add(f"{label}, everything", stream, length, ending | everything)
    return cases


def rope_cases():
    """The model first had 64 positions. One answer crosses that limit, and the other's prompt is far past it."""
    ropes = {
        "dynamic": rope("dynamic", 10000.0, factor=2.0),
        "linear": rope("linear", 10000.0, factor=6.0),
        "yarn": rope("yarn", 10000.0, factor=6.0, original_max_position_embeddings=64),
        "llama3": llama3_rope(6.0, 64) | {"max_position_embeddings": 384},
    }
    cases = []
    for name, changes in ropes.items():
        config = {"max_position_embeddings": 64} | changes
        runs = [
            {"prompt": [1, length], "settings": settings, "answers": generate(load(config), prompt(1, length), settings)}
            for length, settings in [(50, {"maxTokens": 40}), (300, {"maxTokens": 16})]
        ]
        cases.append({"name": name, "config": config, "runs": runs})
    return cases


def long_case():
    """The smallest model that there can be, for 160,000 tokens."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 16}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = sizes | counts | {"max_position_embeddings": 32768} | rope("dynamic", 1e6, factor=2.0)
    tensors = []
    for name, tensor in empty_model(config).state_dict().items():
        low, high = value_range(name, list(tensor.shape), transposed=False)
        seeded = dict(seed=zlib.crc32(name.encode()), low=low, high=high)
        tensors.append(dict(name=name, file="model.safetensors", dtype="F32", shape=list(tensor.shape), **seeded))
    length, settings = 159_990, {"maxTokens": 10}
    answers = generate(load(config, tensors), prompt(0, length), settings)
    return {"config": config, "tensors": tensors, "prompt": [0, length], "settings": settings, "answers": answers}


if __name__ == "__main__":
    with torch.no_grad():
        fixture = {"controls": control_cases(), "ropes": rope_cases(), "long": long_case()}
    write_json(FIXTURES / "generation.json", fixture)
