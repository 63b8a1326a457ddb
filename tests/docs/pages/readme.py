from snippets import Page

page = Page("README.md")
page.cannot_run("make demo", "It builds an environment, and runs these tests")


@page.on_ranks("group.serve(", ranks=4)
def service(block):
    printed = block.run().printed.strip()
    assert printed == "[10. 10.]"
    assert f"`{printed}`" in page.path.read_text()
