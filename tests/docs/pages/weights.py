import asyncio

from snippets import Page

page = Page("docs/weights.md")
page.cannot_run("Publisher(name, *", "It is a signature")
page.cannot_run("Subscriber(name, *", "It is a signature")


async def until(condition, subscribing):
    """Run a subscriber's endless loop until the condition holds."""
    task = asyncio.ensure_future(subscribing)
    while not condition():
        if task.done():
            task.result()
        await asyncio.sleep(0.01)
    task.cancel()
    await asyncio.wait([task])


def linear(value):
    import torch

    model = torch.nn.Linear(2, 1, bias=False).requires_grad_(False)
    model.weight.fill_(value)
    return model


def publish(address, group, model, done):
    """The page's trainer, which makes each weight 7 and publishes it until ``done`` ends."""

    def steps():
        step = 0
        while not done.done():
            yield (step := step + 1)

    block = page.block("await publisher.publish").replacing({"node0:29400": address})
    names = {"trainers": group, "model": model, "train": lambda model: model.weight.fill_(7)}
    return block.run(**names, steps=None, range=lambda _: steps())


async def against_the_trainer(group, address, subscribe):
    own = await group.split(group.rank)
    model = linear(0)
    if group.rank == 0:
        await publish(address, own, model, group.recv_object(1))
    else:
        await until(lambda: (model.weight == 7).all(), subscribe(own, model))
        await group.send_object("done", 0)
    await own.close()


@page.on_ranks("model.load_state_dict(update.state)", "await publisher.publish", torch=True)
async def whole_updates(block, group, address):
    def subscribe(replica, model):
        return block.replacing({"node0:29400": address}).run(replica=replica, model=model)

    await against_the_trainer(group, address, subscribe)


@page.on_ranks("subscriber.stream()", torch=True)
async def streamed_updates(block, group, address):
    from aiocoll.weights import Subscriber

    def subscribe(_, model):
        names = {"address": address, "model": model, "weights": model.state_dict()}
        return block.run(Subscriber=Subscriber, **names)

    await against_the_trainer(group, address, subscribe)
