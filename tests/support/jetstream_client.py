"""Calls ADDRESS through the stubs of the google-jetstream package, and prints what came back as JSON.

It is a program of its own because those stubs and Aviary's claim the same protobuf names.
"""

import json
import sys
from pathlib import Path

import grpc

sys.path.append(str(Path(sys.prefix) / "clients"))
from jetstream.core.proto import jetstream_pb2, jetstream_pb2_grpc


def decode(stub, request, metadata):
    answer = {"text": "", "tokens": [], "code": "OK"}
    try:
        for response in stub.Decode(jetstream_pb2.DecodeRequest(**request), metadata=metadata, timeout=120):
            sample = response.stream_content.samples[0]
            answer["text"] += sample.text
            answer["tokens"] += sample.token_ids
    except grpc.RpcError as error:
        answer["code"] = error.code().name
    return answer


address, calls = sys.argv[1], json.loads(sys.argv[2])
with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
    stub = jetstream_pb2_grpc.OrchestratorStub(channel)
    is_live = stub.HealthCheck(jetstream_pb2.HealthCheckRequest(), timeout=60).is_live
    answers = [decode(stub, request, list(metadata.items())) for request, metadata in calls]
print(json.dumps({"is_live": is_live, "answers": answers}))
