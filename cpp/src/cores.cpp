#include "cores.hpp"

#include <sched.h>

#include <algorithm>
#include <climits>
#include <filesystem>
#include <fstream>
#include <set>
#include <vector>

#include "error.hpp"

namespace tsubu::core {
namespace {

std::string first_line(const std::filesystem::path& path) {
    std::string line;
    std::getline(std::ifstream(path), line);
    return line;
}

// In whole cores, from a quota and a period. No quota is "max", or -1.
int64_t quota_cores(const std::string& setting) {
    int64_t quota = 0, period = 0;
    std::istringstream(setting) >> quota >> period;
    return quota > 0 && period > 0 ? (quota + period - 1) / period : INT64_MAX;
}

}  // namespace

// Two hardware threads of one core count once, since they share its matrix units.
int allowed_cores() {
    std::vector<cpu_set_t> mask(16);  // more processors than Linux can be built for
    const size_t bytes = mask.size() * sizeof(cpu_set_t);
    sched_getaffinity(0, bytes, mask.data());
    std::set<std::string> cores;
    for (size_t cpu = 0; cpu < bytes * CHAR_BIT; ++cpu) {
        if (!CPU_ISSET_S(cpu, bytes, mask.data())) continue;
        const auto siblings = first_line(concat("/sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list"));
        cores.insert(siblings.empty() ? concat(cpu) : siblings);
    }
    return int(cores.size());
}

int thread_limit(int wanted) {
    int64_t cores = wanted ? std::min(wanted, allowed_cores()) : allowed_cores();
    std::ifstream groups("/proc/self/cgroup");
    std::string number, controllers, group;
    while (std::getline(groups, number, ':') && std::getline(groups, controllers, ':') && std::getline(groups, group)) {
        const bool version_2 = controllers.empty();
        if (!version_2 && concat(',', controllers, ',').find(",cpu,") == std::string::npos) continue;
        // This process's cgroup and each above it. A container sees its own group at the top.
        std::filesystem::path folder = version_2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu";
        for (const auto& part : std::filesystem::path(group)) {
            folder /= part.relative_path();
            const auto setting =
                version_2 ? first_line(folder / "cpu.max")
                          : first_line(folder / "cpu.cfs_quota_us") + ' ' + first_line(folder / "cpu.cfs_period_us");
            cores = std::min(cores, quota_cores(setting));
        }
    }
    return int(std::max(cores, int64_t{1}));
}

}  // namespace tsubu::core
