"""The job whose results test_compile.py examines. It imports torch only after it has joined."""

import traceback

import aiocoll


def compiled_calls(folder):
    """For each case: its results when compiled, its plain results, and what the graphs hold."""
    group = aiocoll.join(op_timeout=60).wait()
    if group.rank:  # The ranks import aiocoll.torch and the compiler in opposite orders.
        import torch._dynamo
    import torch
    import torch.distributed as dist

    import aiocoll.torch as differentiable

    dist.init_process_group("aiocoll", f"file://{folder}/store", rank=group.rank, world_size=2)
    peer = 1 - group.rank

    def in_place(x):
        y = x.sin()
        group.allreduce(y).wait()
        return y.cos()

    # These use `x` to the end, since the compiler skips a frame that holds no tensor.
    def planned(x):
        return group.allgatherv(x.sin(), key="k", timeout=60).wait()[peer].cos() + x

    def objects(x):
        return group.allgather_object({"x": x.sin()}).wait()[peer]["x"].cos() + x

    def messages(x):
        sent = group.send(x.sin(), peer)
        got = group.recv(peer).wait()
        sent.wait()
        return got.cos() + x

    def in_a_loop(x):  # The compiler gives this frame up, and then meets those that it calls.
        for _ in range(2):
            x = group.allgather(x).wait()
        return x

    def gradients(x):
        x = x.clone().requires_grad_()
        differentiable.allreduce(x.sin()).wait().cos().sum().backward()
        return x.grad

    def optimizer(x):
        weight = torch.nn.Parameter(torch.ones(4))
        wrapped = differentiable.DistributedOptimizer(torch.optim.SGD([weight], 1))
        (weight * x).sum().backward()
        wrapped.step()
        return weight.detach()

    def process_group(x):
        y = x.sin()
        dist.all_reduce(y)
        dist.all_reduce(y, async_op=True).wait()
        return y.cos()

    def properties(x):
        return (x.sin() * group.rank / group.world_size).cos()

    def run(function):
        graphs = []

        def backend(module, _):
            graphs.append([node.target for node in module.graph.nodes if node.op == "call_method"])
            return module.forward

        inputs = [torch.arange(4.0) + step + 10 * group.rank for step in range(3)]
        compiled = torch.compile(function, backend=backend)
        return (
            [compiled(x).tolist() for x in inputs],
            [function(x).tolist() for x in inputs],
            graphs,
        )

    seen = {}
    cases = in_place, planned, objects, messages, in_a_loop, gradients, optimizer, process_group
    for case in (*cases, properties):
        try:
            seen[case.__name__] = run(case)
        except Exception:
            seen[case.__name__] = traceback.format_exc()
    traced = torch._dynamo.convert_frame.input_codes.seen
    seen["files"] = [code.co_filename for each in traced if (code := each()) is not None]
    dist.destroy_process_group()
    group.close().wait()
    return seen
