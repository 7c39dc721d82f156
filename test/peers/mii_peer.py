"""MII's own client, over its generated stubs: mii_peer.py GRPC_PORT PROMPT..."""

import asyncio
import json
import sys

import grpc
from mii_without_gpu import client

asyncio.set_event_loop(asyncio.new_event_loop())
mii, prompts = client(sys.argv[1]), sys.argv[2:]
settings = dict(max_new_tokens=12, do_sample=False, top_p=0.9)


def failure(call):
    try:
        call()
    except grpc.RpcError as error:
        return f"{error.code().name}: {error.details()}"


streamed = []
mii.generate(prompts[0], streaming_fn=streamed.extend, **settings)
print(json.dumps({
    "streamed": [reply.to_msg_dict() for reply in streamed],
    "unsupported": failure(lambda: mii.generate(prompts, num_beams=2)),
    "terminate": failure(mii.terminate_server),
    "whole": [reply.to_msg_dict() for reply in mii.generate(prompts, **settings)],
}))
