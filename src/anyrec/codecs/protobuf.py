"""Reads the protobuf messages that datasets use: Datums, Examples and SageMaker's Record."""

import math
import re
from functools import cache
from typing import Any

import numpy as np

from anyrec.codecs.limits import Budget
from anyrec.errors import DataError, wrap_parse_errors
from anyrec.schema import Array, Picture

# Each message's fields by number. A map is declared as the list of entries that it is stored as.
_MESSAGES = {
    "Datum": "1 int64 channels, 2 int64 height, 3 int64 width, 4 bytes data, 5 int64 label, 6 float[] floats, "
    "7 bool encoded",
    "AnnotatedDatum": "1 bytes datum, 2 int64 type, 3 Group[] groups",
    "Group": "1 int64 label, 2 Annotation[] annotations",
    "Annotation": "2 Box box",
    "Box": "1 float left, 2 float top, 3 float right, 4 float bottom, 6 bool difficult",
    "Example": "1 Features features, 2 FeatureLists lists",  # with the second, it is a SequenceExample
    "Features": "1 NamedFeature[] entries",
    "NamedFeature": "1 bytes name, 2 Feature value",
    "FeatureLists": "1 NamedList[] entries",
    "NamedList": "1 bytes name, 2 FeatureList value",
    "FeatureList": "1 Feature[] steps",
    "Feature": "1 Strings bytes, 2 Floats float32, 3 Integers int64",
    "Strings": "1 bytes[] values",
    "Floats": "1 float[] values",
    "Integers": "1 int64[] values",
    "Record": "1 NamedValue[] features, 2 NamedValue[] label, 3 bytes uid, 4 bytes metadata, 5 bytes configuration",
    "NamedValue": "1 bytes name, 2 Value value",
    "Value": "2 FloatTensor float32, 3 DoubleTensor float64, 7 IntTensor int32, 9 Strings bytes",
    "FloatTensor": "1 float[] values, 2 int64[] keys, 3 int64[] shape",
    "DoubleTensor": "1 double[] values, 2 int64[] keys, 3 int64[] shape",
    "IntTensor": "1 int32[] values, 2 int64[] keys, 3 int64[] shape",
}
_MAX_AXES = 32
_FEW_NUMBERS = 16  # numpy takes so few more quickly from a list

# Other bytes are told apart by their start, so that they do not load the library.
_VARINT = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
_DATUM = rb"(\x08%b[\x10\x18\x22]|\x22.*\x38\x01)" % _VARINT  # it has a shape, or data that is encoded
DATUM_START = re.compile(_DATUM, re.DOTALL)
ANNOTATED_DATUM_START = re.compile(rb"\x0a" + _VARINT + _DATUM, re.DOTALL)
_MAPS_START = re.compile(rb"\Z|[\x0a\x12](\x00(\Z|\x12)|%b\x0a)" % _VARINT)


@cache
def _classes() -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="anyrec.proto")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, kind, name in map(str.split, fields.split(",")):
            field = message.field.add(name=name, number=int(number), label="LABEL_OPTIONAL")
            element = kind.removesuffix("[]")
            if element != kind:
                field.label = field.LABEL_REPEATED
            if element in _MESSAGES:
                field.type = field.TYPE_MESSAGE
                field.type_name = f".{element}"
            else:
                field.type = field.Type.Value(f"TYPE_{element.upper()}")
    return dict(message_factory.GetMessages([file]))


def _parse(name: str, data: bytes) -> Any:
    """Return a message. The library passes over unknown fields, and would take almost any bytes for one."""
    import google.protobuf.unknown_fields as unknown

    message = _classes()[name].FromString(data)
    if len(unknown.UnknownFieldSet(message)):
        raise ValueError(f"it has fields that no {name} has")
    return message


def datum(data: bytes) -> dict[str, Any]:
    """Return a Datum as a sample: `image` or `data`, with `label` and any `float_data`."""
    with wrap_parse_errors("the Datum"):
        message = _parse("Datum", data)
        shape = [message.channels, message.height, message.width]
        if min(shape) < 0:
            raise ValueError("its shape is malformed")
        content = message.data
        if message.encoded:
            image = Picture(content)
        elif content:
            image = _planar_image(content, shape)
        else:
            return {"data": np.array(message.floats, np.float32).reshape(shape), "label": message.label}
        sample = {"image": image, "label": message.label}
        if message.floats:
            sample["float_data"] = np.array(message.floats, np.float32)
        return sample


def annotated_datum(data: bytes) -> dict[str, Any]:
    """Return Caffe-SSD's AnnotatedDatum as a sample, with a row of `boxes`, `classes` and `difficult` for each box."""
    with wrap_parse_errors("the AnnotatedDatum"):
        message = _parse("AnnotatedDatum", data)
        if not message.HasField("datum"):
            raise ValueError("it has no Datum")
        boxes = [annotation.box for group in message.groups for annotation in group.annotations]
        corners = [(box.left, box.top, box.right, box.bottom) for box in boxes]
        return datum(message.datum) | {
            "boxes": np.array(corners, np.float32).reshape(-1, 4),
            "classes": np.array([group.label for group in message.groups for _ in group.annotations], np.int64),
            "difficult": np.array([box.difficult for box in boxes], bool),
        }


def _planar_image(content: bytes, shape: list[int]) -> Picture:
    planes = np.frombuffer(content, np.uint8).reshape(shape)
    if len(planes) == 1:
        return Picture(planes[0])
    is_bgr = len(planes) == 3
    return Picture(planes.transpose(1, 2, 0), is_bgr)


def encoded_datum(file: bytes, channels: int, height: int, width: int, label: int) -> bytes:
    """Return a Datum that holds an image file."""
    message = _classes()["Datum"](channels=channels, height=height, width=width, data=file, label=label, encoded=True)
    return bytes(message.SerializeToString())


def example(data: bytes, *, thorough: bool = False) -> dict[str, Any]:
    """Return TensorFlow's Example by feature: each as a list of bytes, or as an array of float32 or int64.

    A SequenceExample's feature lists come as tuples of such steps. `thorough` refuses unknown fields at any depth.
    """
    if not _MAPS_START.match(data):
        raise DataError("the record is no Example")
    with wrap_parse_errors("the Example"):
        message = _parse("Example", data)
        if thorough:
            size = message.ByteSize()
            message.DiscardUnknownFields()
            if message.ByteSize() != size:
                raise ValueError("it has fields that no Example has")
        features: dict[str, Any] = {entry.name.decode(): _feature(entry.value) for entry in message.features.entries}
        for entry in message.lists.entries:
            name = entry.name.decode()
            if name in features:
                name = f"feature_lists/{name}"
            features[name] = tuple(map(_feature, entry.value.steps))
        return features


def _feature(feature: Any) -> Array | list[bytes]:
    for kind, held in feature.ListFields():
        values = held.values
        if kind.name == "bytes":
            return list(values[:])
        if len(values) < _FEW_NUMBERS:
            values = values[:]
        return np.array(values, kind.name)
    return []


def sagemaker_record(data: bytes) -> dict[str, Any]:
    """Return a Record as a sample.

    The usual entry `values` gives `features` and `label`. Any other gives `features/NAME` or `label/NAME`.
    """
    if not _MAPS_START.match(data):
        raise DataError("the record is no SageMaker Record")
    with wrap_parse_errors("the SageMaker record"):
        message = _parse("Record", data)
        budget = Budget(len(data))
        sample: dict[str, Any] = {}
        for group in ("features", "label"):
            for entry in getattr(message, group):
                name = f"{group}/{entry.name.decode()}"
                if entry.name == b"values":
                    name = group
                sample[name] = _value(entry.value, budget)
        if not sample:
            raise ValueError("it is no Record message")
        for name in filter(message.HasField, ("uid", "metadata", "configuration")):
            sample[name] = getattr(message, name).decode()
        return sample


def _value(choice: Any, budget: Budget) -> Array | list[bytes]:
    ((kind, tensor),) = choice.ListFields()
    if kind.name == "bytes":
        return list(tensor.values)
    values = np.array(tensor.values, kind.name)
    keys = tensor.keys[:]  # the values' places, in a sparse tensor
    shape = tensor.shape[:]
    has_misfit_keys = keys and (len(keys) != len(values) or not shape)
    if len(shape) > _MAX_AXES or min(keys + shape, default=0) < 0 or has_misfit_keys:
        raise ValueError("a tensor's keys or shape are malformed")
    if len(values) and not keys:
        return values.reshape(shape or -1)
    budget.spend(size=math.prod(shape) * values.itemsize)
    dense = np.zeros(shape or 0, values.dtype)
    dense.flat[keys] = values
    return dense
