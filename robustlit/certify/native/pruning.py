"""Leaving out the channels that a ReLU silences on every ball of a batch. Robust training leaves many such."""

from dataclasses import replace
from math import prod
from typing import TypeGuard

from robustlit.certify.capture.graph import Conv, Graph, Linear, Op, Relu, Reshape
from robustlit.certify.native.intervals import Boxes


def without_dead_channels(graph: Graph, boxes: Boxes) -> Graph:
    """A narrower graph, which is the same function wherever ``boxes`` hold."""
    readers = {number: [other for other, step in graph.items() if number in step.inputs] for number in graph}
    pruned = dict(graph)
    for number in graph:
        chain = [number]
        while len(chain) < 4 and len(readers[chain[-1]]) == 1:
            chain += readers[chain[-1]]
        if len(chain) < 3 or not isinstance(graph[chain[1]].op, Relu):
            continue
        flattens = isinstance(graph[chain[2]].op, Reshape) and len(graph[chain[2]].shape) == 1
        reader = chain[-1] if flattens else chain[2]
        before, after, shape = pruned[number].op, pruned[reader].op, graph[number].shape
        if not (_is_dense(before) and _is_dense(after)):
            continue
        dead = (boxes[number].ends.upper <= 0).transpose(0, 1).flatten(1).all(dim=1)
        alive = (~dead).nonzero()[:, 0]
        if not 0 < len(alive) < len(dead):
            continue
        narrower = (len(alive), *shape[1:])
        before = replace(before, weight=before.weight[alive], bias=None if before.bias is None else before.bias[alive])
        pruned[number] = pruned[number]._replace(op=before, shape=narrower)
        pruned[chain[1]] = pruned[chain[1]]._replace(shape=narrower)
        if flattens:
            pruned[chain[2]] = pruned[chain[2]]._replace(op=Reshape((prod(narrower),)), shape=(prod(narrower),))
        weight = after.weight.unflatten(1, (shape[0], -1))[:, alive].flatten(1, 2)
        pruned[reader] = pruned[reader]._replace(op=replace(after, weight=weight))
    return pruned


def _is_dense(op: Op) -> TypeGuard[Conv | Linear]:
    return isinstance(op, Linear) or (isinstance(op, Conv) and op.groups == 1)
