// Failures inside the library. Each message gives the cause and the remedy; api.cpp turns them into status codes.
#pragma once

#include <tsubu/tsubu.h>

#include <locale>
#include <sstream>
#include <stdexcept>
#include <string>

namespace tsubu::core {

struct Failure : std::runtime_error {
    Failure(tsubu_status code, const std::string& message) : std::runtime_error(message), status(code) {}
    tsubu_status status;
};

std::string concat(const auto&... parts) {
    std::ostringstream text;
    text.imbue(std::locale::classic());  // the host's locale may group digits
    (text << ... << parts);
    return text.str();
}

[[noreturn]] void fail(tsubu_status status, const auto&... parts) { throw Failure(status, concat(parts...)); }

[[noreturn]] void fail_bundle(const auto&... parts) {
    fail(TSUBU_ERROR_BUNDLE, parts...,
         "; copy the bundle again, or repeat the `tsubu-export build` command that made it, with its folder as --out");
}

inline constexpr auto after_fork = "; fork first, and open each pipeline in the process that uses it";
inline constexpr auto more_memory = "; free some, raise this process's limit, or make fewer pictures at once";

// The libraries tell of memory only in words. A thread needs a stack, and the last two are how oneDNN tells of a
// kernel that it had no memory to make.
inline bool tells_of_memory(std::string_view said) {
    if (said.find("could not create a primitive desc") != said.npos) return false;
    for (const auto words : {"bad_alloc", "ailed to allocate", "annot allocate", "out of memory", "pthread_create",
                             "Resource temporarily unavailable", "Broken promise", "could not create a primitive"}) {
        if (said.find(words) != said.npos) return true;
    }
    return false;
}

// Adds an item to a list in a message.
inline void append(std::string& list, const std::string& item, const char* separator = ", ") {
    list += list.empty() ? item : separator + item;
}

}  // namespace tsubu::core
