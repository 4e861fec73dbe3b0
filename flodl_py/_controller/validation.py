"""Reasons why a round cannot run. Every rank of the round raises the same one."""

from collections.abc import Callable, Collection, Mapping

from flodl_py._base.text import disagreement, name_ranks
from flodl_py._controller.subgroup import Membership
from flodl_py._protocol.records import Call, Failure, Outcome
from flodl_py._reduce.layout import layout_of


def find_bad_calls(calls: Mapping[int, Call], roster: Membership, last: Outcome) -> Failure | None:
    call = next(iter(calls.values()))
    if any(other != call for other in calls.values()):
        return _mismatch(calls)
    if gone := _indispensable_departures(call, roster, last):
        return missing_rank(f"The {_name_of(call)}", min(gone), roster)
    if call.op == "broadcast" and call.root not in calls:
        if call.root in roster.members:
            return Failure("peer", f"The root, rank {call.root}, sits this round out.", call.root)
        text = f"The root must be one of {name_ranks(calls)}, but is {call.root}."
        return Failure("config", text)
    if _needs_everyone(call) and (away := roster.members.keys() - calls.keys()):
        return Failure("peer", f"Rank {min(away)} sits the {_name_of(call)} out.", min(away))
    return None


def missing_rank(needs: str, rank: int, roster: Membership) -> Failure:
    advice = (
        "Start the run again, or bring that rank back through admit() on the whole group."
        if roster.strict
        else "Go on with the ranks that are left, or admit() that one to the whole group."
    )
    needs, reason = "A strict group" if roster.strict else needs, roster.departed[rank].reason
    return Failure("peer", f"{needs} cannot go on without rank {rank}: {reason}. {advice}", rank)


def _needs_everyone(call: Call) -> bool:
    return bool(call.slices) or call.op == "all_to_all"


def _name_of(call: Call) -> str:
    return "reduce_scatter" if call.slices else call.op.replace("all_to_all", "exchange")


def _indispensable_departures(call: Call, roster: Membership, last: Outcome) -> Collection[int]:
    if not roster.departed:
        return ()
    if roster.strict:
        return roster.departed.keys() - (roster.candidates() if call.op == "admit" else ())
    if _needs_everyone(call):  # the callers have cut their tensors for these too
        return roster.departed.keys() & last.members
    if call.op != "broadcast":
        return ()
    if call.root in roster.departed:
        return (call.root,)
    # The callers still believe that these will get the tensors, so they are told once.
    return [r for r, gone in roster.departed.items() if not gone.clean and r in last.members]


def _mismatch(calls: Mapping[int, Call]) -> Failure:
    if sides := _sides(calls, _describe_call):
        subject = "The ranks called different collectives"
    elif sides := _sides(calls, lambda call: str(len(layout_of(call.schema).specs))):
        subject = "The ranks passed different numbers of tensors"
    else:
        specs = {call: layout_of(call.schema).specs for call in calls.values()}
        columns = enumerate(zip(*specs.values(), strict=True))
        index = next((index for index, column in columns if len(set(column)) > 1), None)
        subject = f"The ranks differ in tensor {index}"
        sides = _sides(
            calls, lambda call: call.schema.hex()[:32] if index is None else str(specs[call][index])
        )
    return Failure(
        "schema",
        f"{subject}: {sides}. No tensor was changed, and the group can still be used. "
        "Make every rank pass the same shapes and dtypes to the same call.",
    )


def _describe_call(call: Call) -> str:
    match call.op:
        case "average":
            key = "" if call.feedback is None else f", feedback={call.feedback!r}"
            return f"average(wire={call.wire!r}{key})"
        case "broadcast":
            return f"broadcast(root={call.root})"
        case "vote":
            return "a vote of exchange() or of an Agreement"
        case "all_gather" | "all_to_all" | "barrier" | "admit":
            return f"{_name_of(call)}()"
        case _:
            return f"{'reduce_scatter' if call.slices else 'all_reduce'}(op={call.op!r})"


def _sides(calls: Mapping[int, Call], describe: Callable[[Call], str]) -> str:
    return disagreement({rank: describe(call) for rank, call in calls.items()})
