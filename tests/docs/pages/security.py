import dataclasses
import re

from snippets import Page

page = Page("docs/security.md")


@page.in_test("umask 077")
def token(block, tmp_path):
    block = dataclasses.replace(block, text=f"{block.text}printenv AIOCOLL_TOKEN")
    assert re.fullmatch("[0-9a-f]{64}\n", block.shell(tmp_path))
    assert (tmp_path / ".aiocoll-token").stat().st_mode & 0o777 == 0o600
