"""Which other files a model keeps weights in, for those who must fetch them before the model can be read."""

from collections.abc import Iterator

from google.protobuf.message import Message

from conrod.frontends.onnx.messages import TensorProto
from conrod.frontends.onnx.tensors import text
from conrod.frontends.onnx.wire import parse_model


def external_locations(source: memoryview) -> list[str]:
    """As the model spells them: nothing says that they lie within its folder."""
    model, _ = parse_model(source)
    return sorted(set(_locations(model)))


def _locations(message: Message) -> Iterator[str]:
    if isinstance(message, TensorProto):
        if message.data_location == TensorProto.EXTERNAL:
            yield from (text(entry.value) for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                yield from _locations(child)
