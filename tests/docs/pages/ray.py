from snippets import Page

page = Page("docs/ray.md")
for marker in "RayExecutor", "join_actors":
    page.cannot_run(marker, "It needs a cluster, so test_ray_cluster.py runs it on its own")
