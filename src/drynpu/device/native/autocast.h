#pragma once

namespace drynpu {

// The values of drynpu.ascend.autocast.Policy.
enum class CastPolicy { kLowerPrecision, kFloat32, kFloat32UnlessGiven, kWidest, kRefused };

// Does nothing for an operator that this torch lacks.
void register_autocast(const char* operator_name, CastPolicy policy);

} // namespace drynpu
