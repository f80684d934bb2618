"""Demand-directed routing: queries stay, and each key tile goes from its owner straight to the ranks that need it.

Everything is sent before anything is awaited. With a sparse pattern, the first group of heads starts on the
rank's own keys; the later groups have had that time to arrive.
"""

from torch import Tensor

from sparsp_core.attention.exchanges.call import Call, joined_heads
from sparsp_core.attention.exchanges.demand import on_demand
from sparsp_core.attention.mask import Kernel
from sparsp_core.attention.tiles import joined


def routed(call: Call) -> Tensor:
    groups = call.groups(range(len(call.q)), call.routing.spread.ranks)
    if call.choice and not call.dynamic:
        return joined_heads(_static(call, call.choice.kernel, groups))
    if call.choice and call.dynamic and call.routing.others and not call.all_keys:
        return joined_heads(on_demand(call, call.choice.kernel, call.dynamic, groups))
    return joined_heads(_everything(call, groups))


def _receive(call: Call, owners: list[int]) -> tuple[list[Tensor], list[Tensor]]:
    parts = [call.peers.receive(owner, "kv") for owner in owners]
    return [k for k, _ in parts], [v for _, v in parts]


def _everything(call: Call, groups: list[slice]) -> list[Tensor]:
    routing = call.routing
    for heads in groups if routing.others else ():
        call.peers.send(routing.others, "kv", [call.k[heads], call.v[heads]])
    outs = []
    for heads in groups:
        ks, vs = _receive(call, routing.others)
        ks.insert(routing.rank, call.k[heads])
        vs.insert(routing.rank, call.v[heads])
        if call.choice:
            outs.append(call.attend_dynamic(heads, call.q[heads], routing.own_rows, joined(ks), joined(vs)))
        else:
            outs.append(call.attend_all(heads, call.q[heads], ks, vs))
    return outs


def _static(call: Call, kernel: Kernel, groups: list[slice]) -> list[Tensor]:
    for heads in groups:
        for readers, where in call.routing.outgoing:
            call.peers.send(readers, "kv", [x[heads].index_select(1, where) for x in (call.k, call.v)])
    owners = [parcel.owner for parcel in call.routing.incoming]
    local, remote, both = call.routing.masks
    outs = []
    for heads in groups:
        q, k, v = call.q[heads], call.k[heads], call.v[heads]
        prior = call.attend_shared(heads, q)
        if owners and heads == groups[0]:
            early = kernel(q, k, v, local, prior)
            ks, vs = _receive(call, owners)
            outs.append(kernel(q, joined(ks), joined(vs), remote, early).out)
        else:
            ks, vs = _receive(call, owners)
            outs.append(kernel(q, joined([k, *ks]), joined([v, *vs]), both, prior).out)
    return outs
