import numpy as np
from snippets import Page

import aiocoll

page = Page("docs/failures.md")


@page.on_ranks("await group.shrink()", ranks=3)
async def shrink(block, group):
    if group.rank == 1:
        await group.close()
    else:
        after = await block.run(group=group, t=np.ones(2))
        assert list(after.group.parent_ranks) == [0, 2]


@page.on_ranks("await group.replace()", "aiocoll.join_running(", ranks=3)
async def newcomer(block, rank, address):
    group = await aiocoll.join("workers", address=address, label=f"shard-{rank}")
    if rank == 2:
        await group.close()
        block = page.block("aiocoll.join_running(")
    group = (await block.run(group=group, address=address)).group
    assert (group.rank, list(group.parent_ranks)) == (rank, [0, 1, None])
    await group.barrier()
    await group.close()
