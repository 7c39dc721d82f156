"""MII's own replica, load balancer and REST gateway, on loopback, over a pipeline that says " word" every 10 ms."""

import asyncio
import logging
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
from mii_without_gpu import client, deployment

import mii
from mii.batching.data_classes import Response
from mii.constants import GenerationFinishReason as Reason
from mii.grpc_related.modelresponse_server import LoadBalancingInterceptor, ModelResponse, ServiceBase
from mii.grpc_related.proto.modelresponse_pb2_grpc import add_ModelResponseServicer_to_server
from mii.grpc_related.restful_gateway import RestfulGatewayThread

PROMPT_TOKENS = 7


class Pipeline(threading.local):
    """As in MII's own, a request belongs to the thread that put it."""

    def put_request(self, prompt, kwargs):
        self.responses = self.answer(kwargs["max_new_tokens"], kwargs.get("stream"))
        return 1

    def answer(self, count, stream):
        for done in range(1, count + 1):
            time.sleep(0.01)
            if stream:
                yield Response(" word", PROMPT_TOKENS, done, Reason.NONE)
        yield Response("" if stream else " word" * count, PROMPT_TOKENS, count, Reason.LENGTH)

    def get_response(self):
        return 1, next(self.responses)

    def flush_uid(self, uid):
        pass


def serve(service, *interceptors):
    server = grpc.server(ThreadPoolExecutor(32), interceptors=interceptors)
    add_ModelResponseServicer_to_server(service, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    return server, port


# The gateway forks for each request, so MII gives it a process of its own.
if len(sys.argv) > 1:
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    mii.client = lambda name: client(sys.argv[1])
    gateway = RestfulGatewayThread("gpt2-mii-deployment", "127.0.0.1", 0, 32)
    print(f"ports {gateway.server.port} {sys.argv[1]}", flush=True)
    gateway.run()
else:
    asyncio.set_event_loop(asyncio.new_event_loop())
    replica, replica_port = serve(ModelResponse(Pipeline()))
    replicas = [SimpleNamespace(hostname="127.0.0.1", tensor_parallel_ports=[replica_port])]
    balancer, port = serve(ServiceBase(), LoadBalancingInterceptor(deployment(replica_configs=replicas)))
    subprocess.run([sys.executable, "-B", __file__, str(port)])
