"""Protobuf messages of which only a few fields are read, described where they are read."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format


def message_class(name: str, fields: str) -> Any:
    """Makes a message's class from its fields and nested types, in the text form of a `DescriptorProto`."""
    description = f'name: "{name}.proto" message_type {{ name: "{name}" {fields} }}'
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(description, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
