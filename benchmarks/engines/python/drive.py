"""Steps an engine through the loads that arrive on stdin, a JSON line each, and answers with every token's time.

An engine has `add(index, prompt_ids, output_tokens)`, and `step()`, which lists an index for each token that it made.
"""

import json
import os
import sys
import time

OPTIONS = json.loads(sys.argv[1])
# The libraries log to stdout, so they get stderr in its place.
REPLIES = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)


def run(engine, requests, clients, step_tokens=None):
    if hasattr(engine, "limit_steps"):
        engine.limit_steps(step_tokens)
    timings = []
    unfinished = 0
    while unfinished or len(timings) < len(requests):
        while unfinished < clients and len(timings) < len(requests):
            index = len(timings)
            timings.append({"sentMs": 1000 * time.perf_counter(), "tokenTimesMs": []})
            engine.add(index, requests[index]["promptIds"], requests[index]["outputTokens"])
            unfinished += 1
        made = engine.step()
        now = 1000 * time.perf_counter()
        for index in made:
            times = timings[index]["tokenTimesMs"]
            times.append(now)
            unfinished -= len(times) == requests[index]["outputTokens"]
    return timings


def drive(engine):
    one_token = {"requests": [{"promptIds": list(range(100, 105)), "outputTokens": 1}], "clients": 1}
    for load in [one_token] if OPTIONS.get("firstToken") else map(json.loads, sys.stdin):
        print(json.dumps(run(engine, **load)), file=REPLIES, flush=True)
