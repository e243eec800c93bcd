"""Plans of the collectives: from every rank's tree and arguments to this rank's result and traffic."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from distcomm.dtypes import DTYPES, DType
from distcomm.plan.arguments import result_dtype
from distcomm.plan.cuts import Cut, along, cut, join, joinable, stacked, whole
from distcomm.plan.matching import check_shapes, disagreement, match, same_shape
from distcomm.plan.traffic import Alias, BatchKey, Pattern, Traffic, arrival_lanes, moved, reduced
from distcomm.tensors.trees import Tree, leaves, map_leaves
from distcomm.tensors.view import View


class Gathering(NamedTuple):
    """What all ranks brought to a call. Arguments have been checked, each rank's against its own tree."""

    rank: int
    trees: Sequence[Tree]
    arguments: Sequence[dict[str, Any]]

    def agreed(self, name: str, default: Any = None) -> Any:
        values = [arguments.get(name, default) for arguments in self.arguments]
        for rank, value in enumerate(values):
            if value != values[0]:
                raise disagreement(name, 0, repr(values[0]), rank, repr(value))
        return values[0]

    def dtype(self) -> DType | None:
        return DTYPES.get(self.agreed("dtype"))

    def axis(self, name: str = "axis") -> int | None:
        """Ranks may count an axis from either end, as long as it is the same one in every tensor."""
        axes = [arguments[name] for arguments in self.arguments]
        if len(set(axes)) == 2 and None not in axes and min(axes) < 0 <= max(axes):
            ndims = {len(view.shape) + self.agreed("stack", False) for tree in self.trees for view in leaves(tree)}
            if ndims <= {max(axes) - min(axes)}:
                return int(max(axes))
        axis: int | None = self.agreed(name)
        return axis


Planned = tuple[Tree, Traffic]


def _widest(parts: Cut) -> int:
    return max(parts.numel(at) for at in range(len(parts.bounds) - 1))


def _reduce(pattern: Pattern, ranks: Gathering) -> Planned:
    traffic, dtype = Traffic(pattern, ranks.agreed("op"), ranks.agreed("root", 0)), ranks.dtype()
    mine = pattern == "all_reduce" or ranks.rank == traffic.root

    def visit(view: View, views: Sequence[View]) -> View:
        check_shapes(views, same_shape)
        result = view.result(view.shape, dtype=result_dtype(view, dtype))
        key, source, target = reduced(view, result.dtype), whole(view), whole(result)
        traffic.longest[key] += view.numel
        traffic.send(key, source)
        if mine:
            traffic.keep(key, target)
            traffic.aliases.append(Alias(source, 0, target, 0))
        return result

    result = match(ranks.trees, ranks.rank, visit)
    return result if mine else None, traffic


def _reduce_scatter(ranks: Gathering) -> Planned:
    traffic, dtype = Traffic("reduce_scatter", ranks.agreed("op")), ranks.dtype()
    axis, sizes = ranks.axis(), ranks.agreed("sizes")

    def visit(view: View, views: Sequence[View]) -> View:
        check_shapes(views, same_shape)
        parts = cut(view, axis, len(views), sizes)
        result = parts.piece(ranks.rank, result_dtype(view, dtype))
        key, target = reduced(view, result.dtype), whole(result)
        traffic.longest[key] += _widest(parts)
        traffic.send(key, parts, range(len(views)))
        traffic.keep(key, target, [ranks.rank])
        traffic.aliases.append(Alias(parts, ranks.rank, target, 0))
        return result

    return match(ranks.trees, ranks.rank, visit), traffic


def _gather(pattern: Pattern, ranks: Gathering) -> Planned:
    traffic, dtype = Traffic(pattern, root=ranks.agreed("root", 0)), ranks.dtype()
    stack, axis = ranks.agreed("stack"), ranks.axis()
    mine = pattern == "all_gather" or ranks.rank == traffic.root

    def visit(view: View, views: Sequence[View | None]) -> View:
        cast = result_dtype(view, dtype)
        if stack and axis is not None:
            check_shapes(views, same_shape)
            joined = stacked(view, len(views), axis, cast)
        else:
            check_shapes(views, lambda first, second: joinable(first, second, along(first, axis)))
            joined = join(view, views, along(view, axis), cast)
        key = moved(view, cast)
        traffic.longest[key] += _widest(joined)
        if mine:
            traffic.keep(key, joined, range(len(views)))
        if views[ranks.rank] is not None:
            traffic.send(key, whole(view), [ranks.rank], cast)
            if mine:
                traffic.aliases.append(Alias(whole(view), 0, joined, ranks.rank))
        return joined.view

    result = match(ranks.trees, ranks.rank, visit, may_be_none=not stack)
    return result if mine else None, traffic


def _from_root(pattern: Pattern, ranks: Gathering) -> Planned:
    """broadcast and scatter."""
    root = ranks.agreed("root")
    traffic, scatters = Traffic(pattern, root=root), pattern == "scatter"
    axis, sizes = ranks.axis() if scatters else None, ranks.arguments[root].get("sizes")
    for rank, arguments in enumerate(ranks.arguments):
        if arguments.get("sizes") not in (None, sizes):
            raise disagreement("sizes", root, sizes, rank, arguments["sizes"])

    def visit(view: View, views: Sequence[View | None]) -> View | None:
        source = views[root]
        if source is None:
            holder = next(rank for rank, other in enumerate(views) if other is not None)
            raise disagreement(views[holder].name, root, None, holder, views[holder])  # type: ignore[union-attr]
        check_shapes(views, same_shape)
        parts = cut(source, axis, len(views), sizes) if scatters else whole(source)
        lane = ranks.rank if scatters else 0
        result = parts.piece(lane) if scatters else source.result(source.shape, source.offsets)
        result.library, result.device = view.library, view.device
        key, target = moved(source), whole(result)
        traffic.longest[key] += _widest(parts)
        traffic.keep(key, target, [lane])
        if ranks.rank == root:
            traffic.send(key, parts, range(len(views) if scatters else 1))
        if views[ranks.rank] is not None:  # off the root the input is not read, but `out` is often that very tensor
            own = parts if ranks.rank == root else parts._replace(view=view)
            traffic.aliases.append(Alias(own, lane, target, 0))
        return result

    return match(ranks.trees, ranks.rank, visit, may_be_none=True), traffic


def _all_to_all(ranks: Gathering) -> Planned:
    traffic, size = Traffic("all_to_all"), len(ranks.trees)
    split_axis, concat_axis = ranks.axis("split_axis"), ranks.axis("concat_axis")
    symmetric, arrivals = [], arrival_lanes(ranks.rank, size)

    def visit(view: View, views: Sequence[View]) -> View:
        check_shapes(views, lambda first, second: len(first.shape) == len(second.shape) or split_axis is None)
        cuts, distinct = [], {}
        for source, arguments in zip(views, ranks.arguments, strict=True):
            identity = (id(source), repr(arguments["sizes"]))
            if identity not in distinct:
                distinct[identity] = cut(source, split_axis, size, arguments["sizes"])
            cuts.append(distinct[identity])
        # Every rank checks what every rank receives, so that all of them raise.
        for at in range(size if len(distinct) > 1 else 0):
            pieces = {identity: parts.piece(at) for identity, parts in distinct.items()}
            first = cuts[0].piece(at)
            for identity, piece in pieces.items():
                if not joinable(first, piece, along(first, concat_axis)):
                    other = cuts.index(distinct[identity])
                    subject = f"{view.name}, whose pieces for rank {at} must be joined"
                    raise disagreement(
                        subject, 0, f"{views[0]} cut to {first.shape}", other, f"{views[other]} cut to {piece.shape}"
                    )
        own, received = cuts[ranks.rank], [parts.piece(ranks.rank) for parts in cuts]
        joined = join(received[ranks.rank], received, along(received[0], concat_axis))
        key = moved(view)
        traffic.longest[key] += max(map(_widest, distinct.values()))
        traffic.send(key, own, range(size))
        traffic.keep(key, joined, arrivals)
        symmetric.append(joined.axis == own.axis and joined.bounds == own.bounds)
        traffic.aliases.append(Alias(whole(view), 0, whole(joined.view), 0))
        return joined.view

    result = match(ranks.trees, ranks.rank, visit)
    if not all(symmetric):  # otherwise each chunk leaves before the chunk that replaces it arrives
        traffic.aliases.clear()
    return result, traffic


def _bound_by_largest(traffic: Traffic, trees: Sequence[Tree]) -> None:
    for tree in {id(tree): tree for tree in trees}.values():
        counts: Counter[BatchKey] = Counter()
        for view in leaves(tree):
            counts[moved(view)] += view.numel
        for key, count in counts.items():
            traffic.longest[key] = max(traffic.longest[key], count)


def _send_tree(traffic: Traffic, tree: Tree, lane: int) -> None:
    for view in leaves(tree):
        traffic.send(moved(view), whole(view), [lane])


def _keep_tree(traffic: Traffic, tree: Tree, lane: int) -> Tree:
    def visit(view: View) -> View:
        result = view.result(view.shape, view.offsets)
        traffic.keep(moved(view), whole(result), [lane])
        return result

    return map_leaves(visit, tree)


def _all_gather_list(ranks: Gathering) -> Planned:
    traffic, own = Traffic("all_gather"), ranks.trees[ranks.rank]
    _bound_by_largest(traffic, ranks.trees)
    _send_tree(traffic, own, ranks.rank)
    result = [_keep_tree(traffic, tree, rank) for rank, tree in enumerate(ranks.trees)]
    pairs = zip(leaves(own), leaves(result[ranks.rank]), strict=True)
    traffic.aliases = [Alias(whole(source), 0, whole(target), 0) for source, target in pairs]
    return result, traffic


def _all_to_all_list(ranks: Gathering) -> Planned:
    traffic, size = Traffic("all_to_all"), len(ranks.trees)
    _bound_by_largest(
        traffic, [piece for pieces in {id(tree): tree for tree in ranks.trees}.values() for piece in pieces]
    )
    for rank, piece in enumerate(ranks.trees[ranks.rank]):
        _send_tree(traffic, piece, rank)
    arrivals = zip(ranks.trees, arrival_lanes(ranks.rank, size), strict=True)
    return [_keep_tree(traffic, pieces[ranks.rank], lane) for pieces, lane in arrivals], traffic


def _reduce_scatter_list(ranks: Gathering) -> Planned:
    traffic, dtype = Traffic("reduce_scatter", ranks.agreed("op")), ranks.dtype()

    def plan_lane(lane: int) -> Tree:
        counts: Counter[BatchKey] = Counter()

        def visit(view: View, views: Sequence[View]) -> View:
            check_shapes(views, same_shape)
            result = view.result(view.shape, dtype=result_dtype(view, dtype))
            key = reduced(view, result.dtype)
            counts[key] += view.numel
            traffic.longest[key] = max(traffic.longest[key], counts[key])
            traffic.send(key, whole(view), [lane])
            if lane == ranks.rank:
                traffic.keep(key, whole(result), [lane])
                traffic.aliases.append(Alias(whole(view), 0, whole(result), 0))
            return result

        return match([pieces[lane] for pieces in ranks.trees], ranks.rank, visit, path=("x", lane))

    return [plan_lane(lane) for lane in range(len(ranks.trees))][ranks.rank], traffic


def _barrier(ranks: Gathering) -> Planned:
    """Moves nothing, but the ranks' arguments and trees must agree."""
    for name in ranks.arguments[0]:
        ranks.agreed(name)
    match(ranks.trees, ranks.rank, lambda view, views: check_shapes(views, same_shape))
    return None, Traffic("all_gather")


COLLECTIVES: dict[str, Callable[[Gathering], Planned]] = {
    "all_reduce": lambda ranks: _reduce("all_reduce", ranks),
    "reduce": lambda ranks: _reduce("reduce", ranks),
    "reduce_scatter": _reduce_scatter,
    "all_gather": lambda ranks: _gather("all_gather", ranks),
    "gather": lambda ranks: _gather("gather", ranks),
    "broadcast": lambda ranks: _from_root("broadcast", ranks),
    "scatter": lambda ranks: _from_root("scatter", ranks),
    "all_to_all": _all_to_all,
    "all_gather_list": _all_gather_list,
    "all_to_all_list": _all_to_all_list,
    "reduce_scatter_list": _reduce_scatter_list,
    "all_gather_object": lambda ranks: _gather("all_gather", ranks),
    "broadcast_object": lambda ranks: _from_root("broadcast", ranks),
    "Group.split": _all_gather_list,
    "GradientSync": _barrier,
    "barrier": _barrier,
}
