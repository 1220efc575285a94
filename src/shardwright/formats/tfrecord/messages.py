"""Declares `tf.train.SequenceExample` to protobuf, so that parsing one needs no TensorFlow."""

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import Message

_Field = descriptor_pb2.FieldDescriptorProto


def sequence_example_class() -> type[Message]:
    """Returns a new class, in a pool of its own, so that it cannot clash with TensorFlow's."""
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    feature = file.message_type.add(name="Feature")
    feature.oneof_decl.add(name="kind")
    lists = [
        ("bytes_list", "BytesList", _Field.TYPE_BYTES),
        ("float_list", "FloatList", _Field.TYPE_FLOAT),
        ("int64_list", "Int64List", _Field.TYPE_INT64),
    ]
    for number, (name, kind, value_type) in enumerate(lists, 1):
        values = file.message_type.add(name=kind)
        values.field.add(name="value", number=1, type=value_type, label=_Field.LABEL_REPEATED)
        _add_field(feature, name, number, kind).oneof_index = 0
    _add_map(file.message_type.add(name="Features"), "feature", "Feature")
    steps = _add_field(file.message_type.add(name="FeatureList"), "feature", 1, "Feature")
    steps.label = _Field.LABEL_REPEATED
    _add_map(file.message_type.add(name="FeatureLists"), "feature_list", "FeatureList")
    example = file.message_type.add(name="SequenceExample")
    _add_field(example, "context", 1, "Features")
    _add_field(example, "feature_lists", 2, "FeatureLists")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(example.name))


def _add_field(
    message: descriptor_pb2.DescriptorProto, name: str, number: int, kind: str
) -> descriptor_pb2.FieldDescriptorProto:
    """Adds a field that holds a message of the type `kind`."""
    return message.field.add(
        name=name,
        number=number,
        label=_Field.LABEL_OPTIONAL,
        type=_Field.TYPE_MESSAGE,
        type_name=f".{kind}",
    )


def _add_map(message: descriptor_pb2.DescriptorProto, name: str, kind: str) -> None:
    """Adds the field 1, a map from strings to messages of the type `kind`."""
    entry = message.nested_type.add(name=f"{kind}Entry")
    entry.options.map_entry = True
    entry.field.add(name="key", number=1, label=_Field.LABEL_OPTIONAL, type=_Field.TYPE_STRING)
    _add_field(entry, "value", 2, kind)
    _add_field(message, name, 1, f"{message.name}.{entry.name}").label = _Field.LABEL_REPEATED
