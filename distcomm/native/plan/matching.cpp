#include "plan/matching.h"

#include <map>

namespace distcomm {
namespace {

bool is_number(const Node* node) { return node->kind == Kind::tensor && node->view->number != NumberKind::none; }

bool is_same_kind(const Node& a, const Node& b) {
  if (a.kind != b.kind) return false;
  if (a.kind == Kind::tensor) {
    const View &first = *a.view, &second = *b.view;
    return first.dtype == second.dtype && first.on_gpu() == second.on_gpu() && !first.offsets == !second.offsets;
  }
  return !a.is_sequence() || (a.count == b.count && a.fields().equal(b.fields()));
}

class Matcher {
 public:
  Matcher(Arena& arena, const Ranks& ranks, MatchRules rules, const LeafVisitor& visit)
      : arena_(arena), ranks_(ranks), count_(ranks.distinct.size()), rules_(rules), visit_(visit) {}

  void match(const Node* const* nodes, Node& into) {
    const auto is_present = [&](const Node* node) { return node->kind != Kind::none || !rules_.may_be_none; };
    const size_t first = std::find_if(nodes, nodes + count_, is_present) - nodes;
    if (first == count_) return;
    for (size_t other = first + 1; other < count_; ++other)
      if (is_present(nodes[other]) && !is_same_kind(*nodes[first], *nodes[other]) &&
          !(rules_.mixes_numbers && std::all_of(nodes, nodes + count_, is_number)))
        broken("nodes_differ", "path", export_path(nodes[first]), "ranks", rank_pair(first, other), "first",
               export_node(*nodes[first]), "second", export_node(*nodes[other]));
    const size_t like = nodes[ranks_.own()]->kind == Kind::none ? first : ranks_.own();
    if (nodes[like]->kind == Kind::none) return;
    if (nodes[like]->kind != Kind::tensor) return match_children(nodes, first, like, into);
    for (size_t at = 0; at < count_; ++at) views_[at] = nodes[at]->kind == Kind::tensor ? nodes[at]->view : nullptr;
    if (View* result = visit_(*nodes[like]->view, views_)) into.set(result);
  }

 private:
  // The children are visited in the order of the first tree.
  void match_children(const Node* const* nodes, size_t first, size_t like, Node& into) {
    static const Node kNone{};
    const size_t** orders = arena_.make<const size_t*>(count_);
    for (size_t at = 0; at < count_; ++at)
      orders[at] = at != first && nodes[at]->kind == Kind::dict ? order_by_key(nodes, first, at) : nullptr;
    const Node** children = arena_.make<const Node*>(count_);
    Node* results = into.branch_like(arena_, *nodes[like]);
    for (size_t child = 0; child < nodes[first]->count; ++child) {
      const auto place = [&](size_t at) { return orders[at] ? orders[at][child] : child; };
      for (size_t at = 0; at < count_; ++at)
        children[at] = nodes[at]->kind == Kind::none ? &kNone : &nodes[at]->children[place(at)];
      match(children, results[place(like)]);
    }
  }

  // Where each of the first dict's keys is in the other; or null if they are in the same order.
  const size_t* order_by_key(const Node* const* nodes, size_t first, size_t other) {
    const Node &these = *nodes[first], &those = *nodes[other];
    const auto name = [](const Key& key) { return std::pair(key.tag, key.text); };
    const auto same = [&](const Key& a, const Key& b) { return name(a) == name(b); };
    const Key *ours = these.container->keys, *theirs = those.container->keys;
    if (std::equal(ours, ours + these.count, theirs, theirs + those.count, same)) return nullptr;

    std::pmr::map<std::pair<char, std::string_view>, size_t> unmatched(arena_.memory());
    for (size_t at = 0; at < those.count; ++at) unmatched[name(theirs[at])] = at;
    const auto differ = [&](const Node& holder, size_t at) {
      broken("keys_differ", "path", export_path(&these), "ranks", rank_pair(first, other), "key",
             holder.key(at, arena_), "first_has_it", &holder == &these);
    };
    size_t* order = arena_.make<size_t>(these.count);
    for (size_t at = 0; at < these.count; ++at) {
      const auto found = unmatched.extract(name(ours[at]));
      if (!found) differ(these, at);
      order[at] = found.mapped();
    }
    if (these.count != those.count) differ(those, unmatched.empty() ? 0 : unmatched.begin()->second);
    return order;
  }

  nb::tuple rank_pair(size_t first, size_t second) const {
    return nb::make_tuple(ranks_.distinct[first].rank, ranks_.distinct[second].rank);
  }

  Arena& arena_;
  const Ranks& ranks_;
  const size_t count_;
  const MatchRules rules_;
  const LeafVisitor& visit_;
  View** const views_ = arena_.make<View*>(count_);
};

}  // namespace

void match(Arena& arena, const Ranks& ranks, const Node* const* trees, MatchRules rules, const LeafVisitor& visit,
           Node& into) {
  Matcher(arena, ranks, rules, visit).match(trees, into);
}

}  // namespace distcomm
