"""From the JSON that a person gives `send` to what an endpoint carries."""

from collections.abc import Mapping

from ..._util.errors import ConfigurationError, describe
from ...messenger.errors import MessageError
from ...messenger.serializer import JsonSerializer
from ...messenger.type_names import class_of, type_name
from ...worker.endpoint import Endpoint
from ...worker.worker import Worker


class Encoder:
    """Checks JSON against one type, and gives the body and headers for one endpoint."""

    def __init__(self, worker: Worker, endpoint: Endpoint, type_name: str) -> None:
        types = _known_types(worker, endpoint)
        if type_name not in types:
            known = ", ".join(types) or "none"
            raise ConfigurationError(f"unknown type '{type_name}'; the known types are: {known}")
        self._json = JsonSerializer(types[type_name])
        self._headers = {"type": type_name}
        # A subclass of JsonSerializer may write other bytes, so it counts as another format.
        own = endpoint.serializer
        self._other_format = None if type(own) is JsonSerializer else own

    def check(self, text: bytes) -> bytes:
        """The body for `text`, or a `MessageError` that says what is wrong with it."""
        try:
            text.decode()  # the decoder does not look inside the fields that it skips
        except UnicodeDecodeError as error:
            raise MessageError(f"the text is not UTF-8 at byte {error.start + 1}") from None
        if self._other_format is None:
            self._decode(text)
        return self.encode(text)[0]

    def encode(self, text: bytes) -> tuple[bytes, Mapping[str, str]]:
        if self._other_format is None:
            return text, self._headers  # so that fields which this worker does not know survive
        message = self._decode(text)
        try:
            return self._other_format.encode(message)
        except Exception as error:
            raise MessageError(f"the endpoint's serializer failed: {describe(error)}") from None

    def _decode(self, text: bytes) -> object:
        try:
            return self._json.decode(text, self._headers)
        except MessageError:
            raise
        except Exception as error:  # the class's own validators may raise anything
            raise MessageError(f"not a valid {self._headers['type']}: {describe(error)}") from None


def _known_types(worker: Worker, endpoint: Endpoint) -> dict[str, type]:
    routed = [cls for each in worker.endpoints.values() for cls in each.types]
    handled = {type_name(class_of(each)): each for each in (*routed, *worker.annotations)}
    handled |= JsonSerializer(default=endpoint.default).types
    own = endpoint.serializer
    if not isinstance(own, JsonSerializer):
        return handled
    if endpoint.consume and type(own) is JsonSerializer:
        return own.types  # the worker would park any other
    return handled | own.types
