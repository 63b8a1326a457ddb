from types import SimpleNamespace

from snippets import Page

from aiocoll.backend import API_VERSION

page = Page("docs/backends.md")


@page.in_test("class SocketBackend")
def outline(block):
    backend = block.run(my_address=b"here").SocketBackend
    exchanged = []
    backend(SimpleNamespace(exchange=exchanged.append))  # It lacks no abstract method.
    assert (backend.api_version, exchanged) == (API_VERSION, [b"here"])


@page.in_test("Conformance(")
def conformance(block, pytester):
    # tests/backends/conformance runs every feature, also on the socket backend.
    pytester.makepyfile(block.replacing({'"socket"': '"zmq"'}).text)
    pytester.runpytest_inprocess("-k", "exit").assert_outcomes(passed=1)
