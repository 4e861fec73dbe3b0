from flodl_py.program import Block, If, Loop, Program, Region
from tests.harness.cluster import each, errors_of

DEPTH = 8192


def buried(node):
    """A program that runs `node` once, inside DEPTH nodes of all four nesting kinds."""
    for _ in range(DEPTH // 4):
        node = Block([Region("r", [Loop(1, [If(False, [], [node])])])])
    return Program([node])


def run_all(groups, program, make_buffers, **options):
    """Each rank's buffers after the run. `make_buffers` is given the rank."""

    def run(group):
        buffers = make_buffers(group.rank)
        program.run(group, buffers, **options)
        return buffers

    return each(groups, run)


def errors_of_run(groups, program, buffers, **options):
    """`buffers` holds one mapping for each rank."""
    return errors_of(groups, lambda group: program.run(group, buffers[group.rank], **options))
