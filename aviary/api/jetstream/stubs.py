"""The messages and the service of jetstream.proto.

They are built from its compiled descriptor: generated Python would refuse any older protobuf runtime.
"""

from importlib.resources import files
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "jetstream_proto.Orchestrator"

_compiled = descriptor_pb2.FileDescriptorSet.FromString((files(__package__) / "jetstream.binpb").read_bytes())
# Reflection looks in the default pool.
_file = descriptor_pool.Default().AddSerializedFile(_compiled.file[0].SerializeToString())


def _message_class(name: str) -> Any:
    """Return the protobuf class of one of jetstream.proto's messages."""
    return message_factory.GetMessageClass(_file.message_types_by_name[name])


DecodeRequest = _message_class("DecodeRequest")
DecodeResponse = _message_class("DecodeResponse")
HealthCheckResponse = _message_class("HealthCheckResponse")


def add_to_server(servicer: Any, server: Any) -> None:
    """Register the servicer with a gRPC server.

    Requests reach it as bytes, so that they are parsed only once their key and size have been checked.
    """
    methods = {
        "Decode": grpc.unary_stream_rpc_method_handler(
            servicer.Decode, response_serializer=DecodeResponse.SerializeToString
        ),
        "HealthCheck": grpc.unary_unary_rpc_method_handler(
            servicer.HealthCheck, response_serializer=HealthCheckResponse.SerializeToString
        ),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])
