"""CUDA's streams, as lazy as the programming guide allows: nothing runs until something waits for it."""


class Work:
    def __init__(self, action, after):
        self.action, self.after = action, after

    def complete(self):
        """After a failure the rest is dropped, as the memory that it uses may be gone by the next wait."""
        pending, actions = [self], []
        while pending:
            if (work := pending[-1]).after:
                pending.append(work.after.pop())
            else:
                actions.append(pending.pop().action)
                work.action = None
        for action in filter(None, actions):
            action()


class Stream:
    """One that blocks waits for the legacy stream of its context, which in turn waits for all such."""

    def __init__(self, context, *, blocks):
        self.context, self.last, self.captured = context, Work(None, []), None
        self.awaited = [context.legacy] if blocks else []
        context.streams.append(self)
        if blocks:
            context.legacy.awaited.append(self)

    def add(self, action, *after):
        if self.captured is not None:
            self.captured.append(action)
            return
        assert all(each.captured is None for each in self.awaited), "a stream waits for one that is being captured"
        self.last = Work(action, [*after, *(each.last for each in (self, *self.awaited))])

    def synchronise(self):
        assert self.captured is None, "a stream that is being captured is waited for"
        self.last.complete()
