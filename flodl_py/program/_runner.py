"""Runs a program on a group: check, agree, then one node after another."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack

from flodl_py._client.group import Group
from flodl_py._client.tensors import Tensor
from flodl_py.errors import ConfigError, FlodlError
from flodl_py.program import _nodes as nodes
from flodl_py.program._check import ProgramCheck, require_all
from flodl_py.program._fit import Fit
from flodl_py.program._lowering import lower
from flodl_py.program._tensors import duplicate, fill


def run(
    program: nodes.Body,
    group: Group,
    buffers: Mapping[str, Tensor],
    subgroups: Mapping[int, Iterable[int]],
) -> None:
    if not isinstance(group, Group):
        raise ConfigError(
            f"A program runs on a Group from flodl_py.connect(), not on {type(group).__name__}."
        )
    check = ProgramCheck(group)
    fit = Fit(group.rank, check.ranks, buffers)
    runnable, problem = program, None
    try:
        # A lone rank with another number is not the root 0 that lowering takes it for.
        if check.ranks == (0,):
            runnable = lower(program)
        fit.check(program, subgroups)
        originals = _copies(fit)
    except ConfigError as error:
        problem = error  # raising it now would leave the others waiting
    # Also when alone: the group may be closed, or strict and short of a rank.
    check.on_start(program, fit, problem)

    try:
        with ExitStack() as cleanup:
            groups = _open_groups_together(check, group, fit, cleanup)
            _Runner(check, groups, fit).run(runnable.body)
    except BaseException:
        for tensor, original in originals:
            fill(tensor, [original])
        raise


def _copies(fit: Fit) -> list[tuple[Tensor, Tensor]]:
    try:
        return [(tensor, duplicate(tensor)) for tensor in fit.written.values()]
    except (MemoryError, RuntimeError) as error:  # the second is torch's
        raise ConfigError(
            f"There is no memory to copy the buffers that are written: {error}"
        ) from None


def _open_groups_together(
    check: ProgramCheck, world: Group, fit: Fit, cleanup: ExitStack
) -> dict[int, Group]:
    """If one rank cannot open a subgroup, all raise, or its peers would wait there for ever."""
    groups, problem = {}, None
    try:
        groups = _open_groups(world, fit, cleanup)
    except FlodlError as error:
        problem = error
    if len(fit.groups) > 1:
        try:
            check.on_success(problem)
        except FlodlError:
            world._count_subgroups_afresh()  # some ranks have opened more of them than others
            raise
    return groups


def _open_groups(world: Group, fit: Fit, cleanup: ExitStack) -> dict[int, Group]:
    """By id, the groups in which this rank has work. Ids with the same ranks share one."""
    used = {key: fit.groups[key] for key, _ in fit.sent}
    opened = {fit.groups[nodes.WORLD]: world}
    for ranks in sorted(set(used.values()) - opened.keys()):
        subgroup = world.subgroup(ranks)
        assert subgroup is not None  # a rank sends only in groups that list it
        cleanup.callback(subgroup.close)
        opened[ranks] = subgroup
    return {key: opened[ranks] for key, ranks in used.items()}


class _Runner:
    def __init__(self, check: ProgramCheck, groups: Mapping[int, Group], fit: Fit) -> None:
        self._check = check
        self._groups = groups
        self._ranks = fit.groups
        self._buffers = fit.buffers
        self._apart = False  # whether subgroups ran since the ranks last met
        self._problem: FlodlError | None = None  # this rank's first, in that time

    def run(self, body: Sequence[nodes.Node]) -> None:
        entered = [iter(body)]
        while entered:
            node = next(entered[-1], None)
            if node is None:
                entered.pop()
            elif isinstance(node, nodes.Collective):
                self._communicate(node)
            elif isinstance(node, nodes.Copy):
                fill(self._buffers[node.output], [self._buffers[node.input]])
            elif isinstance(node, nodes.If):
                entered.append(iter(node.then if self._decide(node) else node.otherwise))
            elif isinstance(node, nodes.Loop):
                entered.append(_repeat(node.body, self._decide(node)))
            else:
                entered.append(iter(node.body))
        self._meet()

    def _decide(self, node: nodes.If | nodes.Loop) -> int:
        setting = node.condition if isinstance(node, nodes.If) else node.count
        if not isinstance(setting, str):
            return setting
        element = self._buffers[setting].item()
        value = bool(element) if isinstance(node, nodes.If) else max(int(element), 0)
        if node._communicates:
            self._meet()
            self._check.on_value(setting, value)
        return value

    def _communicate(self, node: nodes.Collective) -> None:
        if node.group == nodes.WORLD:
            self._meet()
            self._call(node)
            return
        self._apart = True
        if node.group in self._groups:
            try:
                self._call(node)
            except FlodlError as error:
                # Ranks outside this subgroup know nothing of it, and may be waiting in another.
                self._problem = self._problem or error

    def _meet(self) -> None:
        if self._apart:
            self._apart = False
            self._check.on_success(self._problem)

    def _call(self, node: nodes.Collective) -> None:
        group, ranks, buffers = self._groups[node.group], self._ranks[node.group], self._buffers
        match node:
            case nodes.AllReduce():
                require_all(ranks, group.all_reduce([buffers[node.buffer]], node.op).ranks)
            case nodes.Broadcast():
                group.broadcast([buffers[node.buffer]], node.root)
                require_all(ranks, group.members)
            case nodes.AllGather():
                gathered = group.all_gather(buffers[node.input])
                require_all(ranks, gathered)
                fill(buffers[node.output], [gathered[rank] for rank in ranks])
            case nodes.ReduceScatter():
                share = group.reduce_scatter(buffers[node.input], node.op)
                require_all(ranks, group.members)
                fill(buffers[node.output], [share])


def _repeat(body: Sequence[nodes.Node], count: int) -> Iterator[nodes.Node]:
    for _ in range(count if body else 0):  # lowering leaves empty loops behind
        yield from body
