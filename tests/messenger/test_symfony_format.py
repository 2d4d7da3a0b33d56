"""Symfony's stamps, Nexus's headers, and PHP's own serializer format."""

import base64

import pytest

from nexus_trio import Delivery, Envelope, JsonSerializer, MessageError, UnknownTypeError
from tests.support.messages import Order, Refund

BUS = "Symfony\\Component\\Messenger\\Stamp\\BusNameStamp"
PHP = rb"O:36:\"Symfony\\Component\\Messenger\\Envelope\":2:{}"


def envelope(headers):
    return Envelope(Order(1), Delivery(1, b"{}", headers))


def test_stamps_are_read_by_full_or_short_name_and_the_last_one_counts():
    stamped = envelope({f"X-Message-Stamp-{BUS}": '[{"busName":"a"},{"busName":"é"}]', "type": "x"})
    assert stamped.stamps == {BUS: [{"busName": "a"}, {"busName": "é"}]}
    assert stamped.stamp(BUS) == stamped.stamp("BusNameStamp") == {"busName": "é"}
    assert stamped.stamp("NameStamp") is None


@pytest.mark.parametrize(
    "value",
    ["", "[", "{}", "[]", b"\xff", "\udcff", 7, None, "[" * 100_000],
    ids=lambda value: ascii(value)[:9],
)
def test_a_broken_stamp_does_not_hide_the_others(value):
    stamped = envelope({"X-Message-Stamp-App\\Broken": value, "X-Message-Stamp-App\\Good": "[1]"})
    assert (stamped.stamp("Broken"), stamped.stamp("Good")) == (None, 1)


def test_nexus_headers_are_attributes():
    names = ["Correlation-Id", "Reply-To", "Source-Path", "Target-Path"]
    full, bare = envelope({f"X-Nexus-{name}": name for name in names}), envelope({})
    assert [full.correlation_id, full.reply_to, full.source_path, full.target_path] == names
    assert {bare.correlation_id, bare.reply_to, bare.source_path, bare.target_path} == {None}


@pytest.mark.parametrize("body", [PHP, PHP.replace(b'\\"', b'"'), base64.b64encode(PHP)])
@pytest.mark.parametrize("types", [(Order,), (Order, Refund)])
def test_php_format_is_refused_with_the_setting_to_change(body, types):
    with pytest.raises(MessageError, match=r"messenger\.transport\.symfony_serializer") as raised:
        JsonSerializer(*types).decode(body, {})
    assert not isinstance(raised.value, UnknownTypeError)  # dead letters would drop it
