from snippets import Page

from aiocoll.lowlevel import reserve_address

page = Page("docs/hosts.md")

TRAIN = """
import aiocoll

with aiocoll.join() as group:
    print(group.allreduce(1).wait())
"""


@page.in_test("--nodes 2")
def two_launchers(block, tmp_path):
    (tmp_path / ".aiocoll-token").write_text("a" * 64)
    (tmp_path / "train.py").write_text(TRAIN)
    with reserve_address("127.0.0.1") as address:
        on_one_host = {"node0:29500": address, "# on node0": "&", "# on node1": "; wait $!"}
        printed = block.replacing(on_one_host | {"-n 4": "-n 1"}).shell(tmp_path)
    assert sorted(printed.splitlines()) == ["[0] 2", "[1] 2"]
