"""A FastAPI application that sends. From this folder:

uvicorn fastapi_app:app
curl -X POST localhost:8000/orders/7
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from messages import QUEUE, OrderPlaced

from nexus_trio import AsyncProducer, TransportError

producer = AsyncProducer(QUEUE)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with producer:
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/orders/{order_id}", status_code=202)
async def place_order(order_id: int) -> dict[str, str]:
    return {"message_id": await producer.send(OrderPlaced(order_id))}


@app.exception_handler(TransportError)
async def broker_is_away(request: Request, error: TransportError) -> JSONResponse:
    return JSONResponse({"error": "please try again"}, status_code=503)
