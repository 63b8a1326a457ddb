from snippets import Page

page = Page("docs/testing.md")


def passes(count, block, pytester):
    pytester.makepyfile("import numpy as np\nimport pytest\n" + block.text)
    pytester.runpytest_inprocess().assert_outcomes(passed=count)


@page.in_test("[1, 2, 4]")
def marker(block, pytester):
    passes(3, block, pytester)


@page.in_test("distributed_fixture")
def fixture(block, pytester):
    passes(1, block, pytester)


@page.in_test("local_groups")
def one_process(block):
    block.run().test_sum()


@page.in_test("job.kill(1)")
def killing(block):
    block.run().test_a_death_is_named()
