"""`amqp://`. Only `transport.py` runs in Trio; the rest lives on the asyncio thread."""
