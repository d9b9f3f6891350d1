// Checks a back end against the PyTorch results stored in its bundle.
#pragma once

#include "backends/backend.hpp"
#include "text/tokenizer.hpp"

namespace tsubu::core {

// Runs the probes and the calls, unless the build or an earlier load has passed them in the same setting.
void check_once(Backend& backend, const Tokenizer& tokenizer);

// The same for the probes of one optional stage.
void check_optional_once(Backend& backend, const std::string& stage);

}  // namespace tsubu::core
