// How many threads this process can keep busy. ONNX Runtime counts the whole machine's cores.
#pragma once

namespace tsubu::core {

// The physical cores that `taskset` or a cpuset leaves, or fewer under a cgroup's quota.
int usable_cores();

}  // namespace tsubu::core
