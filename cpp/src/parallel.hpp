// Independent tasks on a few threads.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <system_error>
#include <thread>
#include <vector>

namespace tsubu::core {

// The caller is one of the threads. After a failure no other task starts, and the earliest task's failure is thrown.
inline void in_parallel(size_t count, size_t threads, const std::function<void(size_t)>& task) {
    std::vector<std::exception_ptr> failures(count);
    std::atomic<size_t> next = 0;
    const auto work = [&] {
        for (size_t index; (index = next++) < count;) {
            try {
                task(index);
            } catch (...) {
                failures[index] = std::current_exception();
                next = count;
            }
        }
    };
    {
        std::vector<std::jthread> helpers;
        try {
            while (helpers.size() + 1 < std::min(threads, count)) helpers.emplace_back(work);
        } catch (const std::system_error&) {  // no thread is to be had, so the others do its share
        }
        work();
    }
    for (const auto& failure : failures) {
        if (failure) std::rethrow_exception(failure);
    }
}

}  // namespace tsubu::core
