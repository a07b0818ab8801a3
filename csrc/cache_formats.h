// How the KV cache stores a pair of values.
#pragma once

#include <algorithm>
#include <cmath>

#include "simd.h"

namespace aviary::AVIARY_ISA {

struct Bfloat16Cache {
    using Word = uint32_t;
    static constexpr bool kScaled = false;

    static float unit_for(const float*, int) { return 1; }
    static Word encode(const float* pair, float) { return to_bfloat16(pair[0]) | Word{to_bfloat16(pair[1])} << 16; }
    AVIARY_INLINE static Floats first(const Word* words) { return first_of(load<Pairs>(words)); }
    AVIARY_INLINE static Floats second(const Word* words) { return second_of(load<Pairs>(words)); }
};

// Each token's key and value has a unit of its own in each head, so a token never depends on its block.
struct Int8Cache {
    using Word = uint16_t;
    static constexpr bool kScaled = true;

    static float unit_for(const float* values, int count) {
        float largest = 1e-30f;
        for (int i = 0; i < count; ++i) largest = std::max(largest, std::abs(values[i]));
        return largest / 127;
    }

    static Word encode(const float* pair, float unit) {
        const auto byte = [&](float value) {
            const float shifted = value / unit + kRounder;
            return load<uint32_t>(&shifted) & 0xff;
        };
        return byte(pair[0]) | byte(pair[1]) << 8;
    }

    AVIARY_INLINE static Floats first(const Word* words) { return __builtin_convertvector((Ints)((Pairs)widen_shorts(words) << 24) >> 24, Floats); }
    AVIARY_INLINE static Floats second(const Word* words) { return __builtin_convertvector(widen_shorts(words) >> 8, Floats); }
};

}  // namespace aviary::AVIARY_ISA
