// How pairs of values are stored, in a matrix or the KV cache, and the inner loop that multiplies them.
#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "simd.h"

namespace aviary::AVIARY_ISA {

constexpr int kTileRows = 6;
constexpr int kTileVectors = 4;

// With 16 registers, a tile of more than two rows is half as wide.
constexpr int tile_vectors(int height) { return kHasDots || height <= 2 ? kTileVectors : kTileVectors / 2; }

// What the stored values are multiplied by. Without a bfloat16 product they are widened, and this stays a float.
using Operand = std::conditional_t<kHasDots, uint16_t, float>;

AVIARY_INLINE void store_operands(Operand* to, Floats values) { kHasDots ? store(to, to_bfloat16(values)) : store(to, values); }

// Of the values' sizes, but neither zero nor infinite.
inline float largest_of(const float* values, int count) {
    Floats largest = splat(1e-30f);
    for (int i = 0; i < count; i += kLanes) largest = larger(keep_first(size_of(load(values + i)), count - i, 0), largest);
    return std::min(max_of(largest), 1e30f);
}

struct Bfloat16Pairs {
    using Item = uint16_t;
    using Word = uint32_t;
    static constexpr bool kScaled = false;

    static float unit_for(const float*, int) { return 1; }
    AVIARY_INLINE static HalfShorts encode(Floats values, float) { return to_bfloat16(values); }
    AVIARY_INLINE static Pairs both(const Word* words) { return load<Pairs>(words); }
    AVIARY_INLINE static Floats first(const Word* words) { return first_of(load<Pairs>(words)); }
    AVIARY_INLINE static Floats second(const Word* words) { return second_in_place(load<Pairs>(words)); }
};

// Each token's key and value has a unit of its own in each head, so a token never depends on its block.
struct Int8Pairs {
    using Item = int8_t;
    using Word = uint16_t;
    static constexpr bool kScaled = true;

    static float unit_for(const float* values, int count) { return largest_of(values, count) / 127; }
    AVIARY_INLINE static QuarterBytes encode(Floats values, float unit) { return round_to_bytes(values / unit); }
    // A bfloat16 holds any byte exactly.
    AVIARY_INLINE static Pairs both(const Word* words) { return (Pairs)first(words) >> 16 | (Pairs)second(words); }
    AVIARY_INLINE static Floats first(const Word* words) { return __builtin_convertvector((Ints)((Pairs)widen_shorts(words) << 24) >> 24, Floats); }
    AVIARY_INLINE static Floats second(const Word* words) { return __builtin_convertvector(widen_shorts(words) >> 8, Floats); }
};

// AVX2's 16-bit cache, which it multiplies as integers. Each key and value has a unit, which is a power of two.
struct FixedPairs {
    using Item = int16_t;
    using Word = uint32_t;
    static constexpr bool kScaled = true;
    static constexpr float kLargest = 8192;

    static float unit_for(const float* values, int count) { return power_of_two_from(splat(largest_of(values, count) / kLargest))[0]; }
    AVIARY_INLINE static HalfShorts encode(Floats values, float unit) { return round_to_shorts(values * (1 / unit)); }
};

using WidePairs = std::conditional_t<kLanes == 8, FixedPairs, Bfloat16Pairs>;  // Of a cache that is not int8.

// Adds to each sum a row's next two operands, times the pairs that `words(vector)` points to.
// With fewer than 16 lanes, the first two vectors must be adjacent.
template <class Format, int Height, int Vectors, class Words>
AVIARY_INLINE void accumulate(Floats (&sums)[Height][Vectors], const Operand* operands, size_t stride, const Words& words) {
    if constexpr (kHasDots) {
        Pairs columns[Vectors];
        AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) columns[v] = Format::both(words(v));
        AVIARY_UNROLL for (int r = 0; r < Height; ++r) {
            const Pairs pair = load<uint32_t>(operands + r * stride) + Pairs{};
            AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = dot_pairs(columns[v], pair, sums[r][v]);
        }
    } else {
        asm("" : "+r"(operands));  // Or each half of each row would get a register.
        auto* first = words(0);
        AVIARY_UNROLL for (int half = 0; half < 2; ++half) {
            asm volatile("" : "+r"(first));  // Load the pairs again: keeping them would spill a sum.
            Floats columns[Vectors];
            AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) {
                const auto* from = v < 2 ? first + v * kLanes : words(v);
                columns[v] = half ? Format::second(from) : Format::first(from);
            }
            AVIARY_UNROLL for (int r = 0; r < Height; ++r) {
                const Floats value = splat(operands[r * stride + half]);
                AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) mul_add_in_place(columns[v], value, sums[r][v]);
            }
        }
    }
}

}  // namespace aviary::AVIARY_ISA
