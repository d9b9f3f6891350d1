// How many threads this process can keep busy. The libraries count the whole machine's cores.
#pragma once

namespace tsubu::core {

// The physical cores that `taskset` or a cpuset leaves.
int allowed_cores();

// Those, or fewer under a cgroup's quota, or the `wanted` number if that is lower and not 0.
int thread_limit(int wanted);

}  // namespace tsubu::core
