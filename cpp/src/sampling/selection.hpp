// Chooses the back end that runs a bundle.
#pragma once

#include "backends/backend.hpp"
#include "text/tokenizer.hpp"

namespace tsubu::core {

// A back end that is named runs or fails. "auto" takes the fastest that works, and says in `skipped` why no faster.
std::unique_ptr<Backend> choose_backend(Bundle& bundle, const Tokenizer& tokenizer, const tsubu_options& options,
                                        std::string& skipped);

}  // namespace tsubu::core
