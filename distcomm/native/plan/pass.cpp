#include "plan/pass.h"

#include <algorithm>

#include "exchange/gil.h"
#include "loops/instruction_set.h"

namespace distcomm {
namespace {

constexpr int64_t kWorthReleasingGil = 256 << 10;

}  // namespace

void Pass::add(Run& run, const Dim* dims, int ndim, bool on_gpu) {
  if (!on_gpu && run.pieces.empty()) return host.add(run, run.src_offset, run.dst_offset, dims, ndim);
  run.dims.assign(dims, dims + ndim);
  on_gpu ? gpu.push_back(std::move(run)) : host.add_pieces(std::move(run));
}

void Pass::add_unless_in_place(Run& run, const Dim* dims, int ndim) {
  const bool is_identity = run.src_offset == run.dst_offset && run.from == run.to &&
                           std::all_of(dims, dims + ndim, [](Dim dim) { return dim.src == dim.dst; });
  if (is_identity) identities.push_back({run.src, run.dst, {}});
  (is_identity ? identities.back().copy : host).add(run, run.src_offset, run.dst_offset, dims, ndim);
}

void Pass::run_on_host(const Tensors& tensors) const {
  if (!uses_host()) return;
  const Addresses addresses = tensors.addresses.data();
  const auto moves = [&](const Identity& each) { return addresses[each.source] != addresses[each.target]; };
  int64_t bytes = sum ? sum->bytes() : host.bytes();
  for (const Identity& each : identities) bytes += moves(each) ? each.copy.bytes() : 0;
  std::optional<WithoutGil> released;
  if (bytes >= kWorthReleasingGil) released.emplace();
  const bool non_temporal = worth_non_temporal(bytes);
  const LoopScope scope(non_temporal);
  sum ? sum->sum(addresses, non_temporal) : host.copy(addresses, nullptr, non_temporal);
  for (const Identity& each : identities)
    if (moves(each)) each.copy.copy(addresses, nullptr, non_temporal);
}

}  // namespace distcomm
