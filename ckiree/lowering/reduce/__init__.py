from ckiree.lowering.plan import Plan


def candidates(spec, target):
    yield Plan(schedules=(), dispatches=())
