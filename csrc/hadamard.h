// The change of basis that a ByteMatrix is kept in. `rotate` in aviary/kernels/quantize.py is the weights' side.
#pragma once

#include "product.h"

namespace aviary::AVIARY_ISA {

constexpr int kGroupVectors = kGroupInputs / kLanes;

template <int Distance = 1>
AVIARY_INLINE void hadamard(Floats (&group)[kGroupVectors]) {
    AVIARY_UNROLL for (int v = 0; v < kGroupVectors; ++v) {
        if constexpr (Distance < kLanes) {
            group[v] = mul_add(group[v], lane_numbers() & Distance ? splat(-1) : splat(1), swap_lanes<Distance>(group[v]));
        } else if (constexpr int kApart = Distance / kLanes; v & kApart) {
            const Floats low = group[v - kApart], high = group[v];
            group[v - kApart] = low + high, group[v] = low - high;
        }
    }
    if constexpr (2 * Distance < kGroupInputs) hadamard<2 * Distance>(group);
}

struct Rotation {
    const float* gains;  // For each input.

    // Writes `count` of a row's inputs, from `first` on, in the matrix's basis.
    AVIARY_INLINE void apply(const Norm::Of row, int first, int count, float* to) const {
        for (int i = first; i < first + count; i += kGroupInputs, to += kGroupInputs) {
            Floats group[kGroupVectors];
            AVIARY_UNROLL for (int v = 0; v < kGroupVectors; ++v) group[v] = row.at(i + v * kLanes) * load(gains + i + v * kLanes);
            hadamard(group);
            AVIARY_UNROLL for (int v = 0; v < kGroupVectors; ++v) store(to + v * kLanes, group[v]);
        }
    }

    // Takes a column of weights back to the checkpoint's basis.
    void restore(float* weights, int count) const {
        for (int i = 0; i < count; i += kGroupInputs) {
            Floats group[kGroupVectors];
            std::memcpy(group, weights + i, sizeof group);
            hadamard(group);
            for (int v = 0; v < kGroupVectors; ++v) store(weights + i + v * kLanes, group[v] * load(gains + i + v * kLanes));
        }
    }
};

}  // namespace aviary::AVIARY_ISA
