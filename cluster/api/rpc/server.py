"""A `grpc.aio` server around the servicer, with health and reflection."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress
from typing import Any, TypeAlias

import grpc
from google.protobuf.descriptor import MethodDescriptor
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from shoal.cluster.api.rpc.servicer import Servicer, text_metadata
from shoal.cluster.api.service import Service
from shoal.engine.errors import ShoalError
from shoal.protos import generation_pb2 as pb

_Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
_REFLECTION_NAMES = ("grpc.reflection.v1.ServerReflection", reflection.SERVICE_NAME)


def create_server(service: Service, *, reuse_port: bool) -> grpc.aio.Server:
    """It has no port yet."""
    server = grpc.aio.server(
        options=[
            ("grpc.so_reuseport", int(reuse_port)),
            # Room to read a message that is too large, and so to name the limit in the refusal.
            (
                "grpc.max_receive_message_length",
                min(4 * service.settings.limits.max_body_size, 2**30),
            ),
            ("grpc.max_allowed_incoming_connections", service.settings.limits.max_connections),
            ("grpc.max_connection_idle_ms", 300_000),  # clients connect again by themselves
            # Notice clients that vanish, and let clients do the same for us.
            ("grpc.keepalive_time_ms", 60_000),
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
        ]
    )
    servicer = Servicer(service)
    described: list[Any] = [
        *pb.DESCRIPTOR.services_by_name.values(),
        *health_pb2.DESCRIPTOR.services_by_name.values(),
    ]
    tables = {
        descriptor.full_name: {
            method.name: _handler(getattr(servicer, method.name), method)
            for method in descriptor.methods
            if hasattr(servicer, method.name)
        }
        for descriptor in described
    }
    # The two versions of reflection differ in name alone.
    reflect = _reflection_handler(service, [*tables, reflection.SERVICE_NAME])
    tables |= {name: {"ServerReflectionInfo": reflect} for name in _REFLECTION_NAMES}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(name, table) for name, table in tables.items()]
    )
    return server


def _handler(
    call: Callable[..., Any], method: MethodDescriptor
) -> "grpc.RpcMethodHandler[Any, Any]":
    async def unary(request: bytes, context: _Context) -> bytes:
        try:
            reply: bytes = (await call(request, context)).SerializeToString()
        except ShoalError:
            return b""  # the servicer has set the status
        return reply

    async def stream(request: bytes, context: _Context) -> None:
        # Closed here, because grpc would leave a generator that is cancelled mid-write running.
        async with aclosing(call(request, context)) as replies:
            with suppress(ShoalError):
                async for reply in replies:
                    await context.write(reply.SerializeToString())

    if method.server_streaming:
        return grpc.unary_stream_rpc_method_handler(stream)
    return grpc.unary_unary_rpc_method_handler(unary)


def _reflection_handler(service: Service, names: list[str]) -> "grpc.RpcMethodHandler[Any, Any]":
    servicer: Any = reflection.aio.ReflectionServicer(names)  # its stubs hide the generator

    async def reflect(requests: AsyncIterator[Any], context: _Context) -> None:
        try:
            service.keys.check(text_metadata(context), "inference")
        except ShoalError as error:
            await context.abort(grpc.StatusCode[error.code], str(error))
        async for reply in servicer.ServerReflectionInfo(requests, context):
            await context.write(reply)

    return grpc.stream_stream_rpc_method_handler(
        reflect,
        request_deserializer=reflection_pb2.ServerReflectionRequest.FromString,
        response_serializer=reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
