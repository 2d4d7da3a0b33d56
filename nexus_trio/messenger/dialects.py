"""JSON as other languages write it. These forms lose nothing, so they are read.

    1.0 for an int          JavaScript, Lua and others have one kind of number
    [] for an empty map     PHP has one kind of array, and writes keys 0, 1, 2… as a list too
    {} for an empty list    Lua has one kind of table
    null for either         Go writes that for a slice or a map that was never made

A message comes here only after the plain reading has failed, so the others pay nothing.
"""

import json
from decimal import Decimal
from functools import cache
from typing import Any

import msgspec
import msgspec.inspect as types

_DECODER = msgspec.json.Decoder(float_hook=Decimal)  # so that no number is rounded on the way
_ENCODER = msgspec.json.Encoder(decimal_format="number")
_RECORDS = (types.StructType, types.DataclassType, types.TypedDictType)
_LISTS = (types.CollectionType, types.TupleType, types.NamedTupleType)
#: A whole number with more digits than a float holds was rounded before it was written.
_EXACT = 2**53

_type_info = cache(types.type_info)


def in_utf8(body: bytes) -> bytes:
    """Without a byte order mark, and out of UTF-16 or UTF-32."""
    return body.decode(json.detect_encoding(body)).encode()


def fitted(body: bytes, annotation: Any) -> bytes:
    """`body`, with those forms changed to the ones that `annotation` asks for."""
    return _ENCODER.encode(_fit(_DECODER.decode(body), _type_info(annotation)))


def fitted_to_problems(body: bytes, problems: list[Any]) -> bytes:
    """The same for a pydantic model, by the list of what it found wrong."""
    top = {(): _DECODER.decode(body)}
    for problem in problems:
        parent: Any = top
        place: Any = ()
        for step in problem["loc"]:  # in a union, some steps name a member and not a place
            value = parent[place]
            is_index = isinstance(value, list) and isinstance(step, int) and step < len(value)
            if is_index or step in _keys(value):
                parent, place = value, step
        if problem["type"] in ("dict_type", "model_type", "dataclass_type"):
            parent[place] = _as_map(parent[place], is_record=problem["type"] != "dict_type")
        elif problem["type"] in ("list_type", "tuple_type", "set_type", "frozen_set_type"):
            parent[place] = _as_list(parent[place])
    return _ENCODER.encode(top[()])


def _keys(value: Any) -> Any:
    return value if isinstance(value, dict) else ()


def _fit(value: Any, wanted: Any) -> Any:
    if isinstance(wanted, types.Metadata):
        return _fit(value, wanted.type)
    if isinstance(wanted, types.UnionType):
        return _fit_union(value, [getattr(each, "type", each) for each in wanted.types])
    if isinstance(wanted, types.IntType | types.EnumType | types.LiteralType):
        is_exact = isinstance(value, Decimal) and value.copy_abs() <= _EXACT
        return int(value) if is_exact and value == value.to_integral_value() else value
    if _is_map(wanted):
        value = _as_map(value, is_record=not isinstance(wanted, types.DictType))
        inner = {field.encode_name: field.type for field in getattr(wanted, "fields", ())}
        other = getattr(wanted, "value_type", None)
        if isinstance(value, dict):
            return {name: _fit(item, inner.get(name, other)) for name, item in value.items()}
    elif isinstance(wanted, _LISTS) and isinstance(value := _as_list(value), list):
        if isinstance(wanted, types.CollectionType):
            return [_fit(item, wanted.item_type) for item in value]
        kinds = getattr(wanted, "item_types", None) or [each.type for each in wanted.fields]  # type: ignore[union-attr]
        return [*map(_fit, value, kinds), *value[len(kinds) :]]
    return value


def _fit_union(value: Any, members: list[Any]) -> Any:
    """A member that takes the value as it is comes first."""
    if value is None:
        return None
    if isinstance(value, Decimal):
        takes_it = any(isinstance(m, types.FloatType | types.DecimalType) for m in members)
        chosen = [] if takes_it else [m for m in members if isinstance(m, types.IntType)]
    elif isinstance(value, list | dict):
        tags = _keys(value)
        maps = [m for m in members if _is_map(m) and _has_tag(m, tags)]
        lists = [m for m in members if isinstance(m, _LISTS)]
        chosen = maps + lists if isinstance(value, dict) else lists + maps
    else:
        chosen = []
    return _fit(value, chosen[0]) if chosen else value


def _has_tag(member: Any, value: Any) -> bool:
    field = getattr(member, "tag_field", None)
    return field is None or (field in value and value[field] == member.tag)


def _is_map(wanted: Any) -> bool:
    is_array = getattr(wanted, "array_like", False)
    return isinstance(wanted, (types.DictType, *_RECORDS)) and not is_array


def _as_map(value: Any, *, is_record: bool) -> Any:
    if is_record:
        return {} if value == [] else value
    if value is None or isinstance(value, list):
        return {str(number): item for number, item in enumerate(value or ())}
    return value


def _as_list(value: Any) -> Any:
    return [] if value is None or value == {} else value
