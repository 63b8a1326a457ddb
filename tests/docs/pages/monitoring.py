from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np
from snippets import Page

page = Page("docs/monitoring.md")


@page.on_ranks("start_http_server")
def prometheus(block, group):
    group.barrier().wait()
    on_a_free_port = {
        "prometheus_client.start_http_server(9100)": (
            "server, _ = prometheus_client.start_http_server(0, '127.0.0.1')"
        )
    }
    port = block.replacing(on_a_free_port).run().server.server_port
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}", timeout=60) as response:
        series = response.read().decode()
    assert f'aiocoll_world_size{{group="default",rank="{group.rank}"}} 2.0' in series


@page.on_ranks("dump_trace")
async def trace(block, group):
    await group.allreduce(np.ones(2))
    await block.run(group=group)
    await group.barrier()
    traces = [path.read_text() for path in Path("traces").iterdir()]
    assert ["allreduce" in each for each in traces] == [True, True]
