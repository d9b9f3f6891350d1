// Cuts a stage's inputs along its `split` axis, and puts the pieces' outputs together again.
#pragma once

#include "bundle/contract.hpp"

namespace tsubu::core {

// The inputs for each item of that axis, with the one item of each other axis that it points to.
std::vector<Tensors> pieces_of(const Stage& stage, const Tensors& inputs);

Tensors joined(const Stage& stage, const Tensors& inputs, const std::vector<Tensors>& results);

}  // namespace tsubu::core
