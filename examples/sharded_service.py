"""A web service whose model is split across processes, and which replaces one that dies.

    export AIOCOLL_ADDRESS=localhost:29500
    uvicorn --app-dir examples sharded_service:app --workers 2
    curl localhost:8000/predict --json '{"x": [1, 2, 3, 4], "steps": 10}'

Every process holds a shard, and takes requests. On several hosts, start one on each, with an
AIOCOLL_TOKEN. One that is started with SPARE=1 waits until a shard is lost, and takes its place.
"""

import contextlib
import math
import os

import anyio
import numpy as np
import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

import aiocoll
import aiocoll.metrics

SHARDS = int(os.environ.get("SHARDS", "2"))
DRAIN_SECONDS = 25  # After its own requests, a shard that is stopping serves the others' this long.
WIDTH, HIDDEN = 4, 256

# A real service would load only its own shard.
UP, DOWN = np.random.default_rng(0).normal(0, 0.05, (2, HIDDEN, WIDTH))


async def run_model(scope: aiocoll.Scope, x: list[float], steps: int) -> list[float]:
    """Runs on every shard, once for each request."""
    up, down = (weights[scope.rank :: scope.world_size] for weights in (UP, DOWN))
    state = np.zeros(WIDTH)
    for _ in range(steps):
        share = np.maximum(up @ (x + state), 0) @ down
        state += np.tanh(await scope.allreduce(share) - state) / 8
    return state.tolist()


async def keep_serving(stopping: anyio.Event) -> None:
    if os.environ.get("SPARE") == "1":
        group = await aiocoll.join_running(join_timeout=math.inf)
    else:
        group = await aiocoll.join(rank="auto", world_size=SHARDS, join_timeout=math.inf)
    try:
        while not stopping.is_set():
            with contextlib.suppress(aiocoll.PeerLostError, aiocoll.WithdrawnError):
                async with group.serve(run_model) as app.state.service:
                    await stopping.wait()
            app.state.service = None
            if not stopping.is_set():
                group = await group.replace()
    finally:
        with anyio.CancelScope(shield=True):
            await group.close()


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI):
    app.state.service, stopping = None, anyio.Event()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(keep_serving, stopping)
        yield
        stopping.set()
        grace = DRAIN_SECONDS if app.state.service else 0
        tasks.cancel_scope.deadline = anyio.current_time() + grace


app = FastAPI(lifespan=lifespan)
metrics = aiocoll.metrics.Collector()


class Query(BaseModel):
    x: list[float] = Field(min_length=WIDTH, max_length=WIDTH)
    steps: int = Field(10, ge=1)
    timeout: float = Field(5, gt=0, le=60)


async def answer(query: Query) -> Response:
    if app.state.service is None:
        return JSONResponse({"detail": "a shard is missing"}, 503)
    try:
        y = await app.state.service.call(query.x, query.steps, timeout=query.timeout)
    except aiocoll.CollectiveTimeout as error:
        return JSONResponse({"detail": str(error)}, 504)
    except (aiocoll.PeerLostError, aiocoll.WithdrawnError) as error:
        return JSONResponse({"detail": str(error)}, 503)
    return JSONResponse({"y": y})


@app.post("/predict")
async def predict(query: Query, request: Request) -> Response:
    async def cancel_on_disconnect() -> None:
        await request.receive()  # The body has been read, so nothing else can come.
        tasks.cancel_scope.cancel()  # This ends the call on every shard.

    response = Response(status_code=499)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(cancel_on_disconnect)
        response = await answer(query)
        tasks.cancel_scope.cancel()
    return response


@app.get("/healthz")
async def health() -> Response:
    return Response(status_code=200 if app.state.service else 503)


@app.get("/metrics")
def scrape() -> Response:
    text = prometheus_client.generate_latest(metrics)
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)
