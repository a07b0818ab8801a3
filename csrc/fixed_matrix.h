// bfloat16 matrices in fixed point, since x86's vectors multiply 16-bit integers faster than floats or bfloat16s.
//
// A column's unit is a power of two, so a weight keeps all of its bits unless it is under 128 units. A weight is
// then eight bits, a shift and a sign: 12 bits.
#pragma once

#include "amx.h"
#include "product.h"

namespace aviary::AVIARY_ISA {

constexpr bool kHasFixedPoint = kLanes >= 8 && !kHasAmx;

// Laid out [panel][input pair]. A line has the magnitudes of vectors 0 and 1 in alternate bytes, then those of
// 2 and 3, and then a nibble for each magnitude: the low ones for 0 and 1.
struct FixedMatrix {
    static constexpr int kLineBytes = 3 * sizeof(Bytes);
    static constexpr int kStretchPairs = 128;
    static constexpr float kLargest = 255 << 6;
    // A sum is at most the product of its two vectors' lengths, and these keep that under 2^31.
    static constexpr float kWeightsLength = 32700, kInputsLength = 65500;

    const int8_t* data;
    const float* scales;
    int panels, pairs;

    const int8_t* lines(int panel) const { return data + size_t(panel) * pairs * kLineBytes; }

    AVIARY_INLINE static Shorts decode(const int8_t* line, int vector) {
        static constexpr int8_t kFactors[] = {1, 2, 4, 8, 16, 32, 64, 0, -1, -2, -4, -8, -16, -32, -64, 0};
        const Words nibbles = load<Words>(line + 2 * sizeof(Bytes)) >> vector / 2 * 4 & 0x0f0f;
        const Words magnitudes = load<Words>(line + vector / 2 * sizeof(Bytes)) & (vector % 2 ? Words{} + 0xff00 : Words{} + 0x00ff);
        return dot_byte_pairs((Bytes)magnitudes, look_up(kFactors, (Bytes)nibbles));
    }

    void read_column(int column, float* to) const {
        const int8_t* line = lines(column / kPanelColumns);
        for (int pair = 0; pair < pairs; ++pair, line += kLineBytes) {
            const Shorts weights = decode(line, column % kPanelColumns / kLanes);
            for (int i = 0; i < 2; ++i) to[2 * pair + i] = scales[column] * weights[column % kLanes * 2 + i];
        }
    }

    // From a plain panel. Returns false if a column is not finite, or if over two thirds of its weights would be rounded.
    static bool encode(const uint32_t* plain, int pairs, int8_t* to, float* scales) {
        Floats units[kPanelVectors], inverses[kPanelVectors], slack[kPanelVectors] = {};
        for (int v = 0; v < kPanelVectors; ++v) {
            units[v] = units_for(plain + v * kLanes, pairs), inverses[v] = 1.f / units[v];
            store(scales + v * kLanes, units[v]);
        }
        for (int pair = 0; pair < pairs; ++pair, to += kLineBytes) {
            Pairs line[3] = {};
            AVIARY_UNROLL for (int v = 0; v < kPanelVectors; ++v, plain += kLanes) {
                AVIARY_UNROLL for (int i = 0; i < 2; ++i) {
                    const Floats weight = i ? second_of(load<Pairs>(plain)) : first_of(load<Pairs>(plain));
                    const Floats whole = size_of(weight) * inverses[v] + kRounder - kRounder;
                    slack[v] += (whole * units[v] == size_of(weight) ? splat(2) : splat(-1)) + weight * 0;
                    const Pairs shift = (((Pairs)larger(whole, splat(128)) >> 23) - 134) & 7;
                    line[v / 2] |= (Pairs)__builtin_convertvector(whole, Ints) >> shift << (16 * i + v % 2 * 8);
                    line[2] |= (shift | (Pairs)weight >> 31 << 3) << (16 * i + v % 2 * 8 + v / 2 * 4);
                }
            }
            std::memcpy(to, line, sizeof line);
        }
        return std::all_of(slack, slack + kPanelVectors, [](Floats each) { return max_of(each >= 0 ? Floats{} : splat(1)) == 0; });
    }

private:
    // The least powers of two that keep a vector's columns within both limits.
    static Floats units_for(const uint32_t* plain, int pairs) {
        Floats largest = splat(1e-30f), longest = splat(kWeightsLength * kWeightsLength);
        for (int pair = 0; pair < pairs; ++pair) {
            const Pairs both = load<Pairs>(plain + pair * kPanelColumns);
            largest = larger(larger(size_of(first_of(both)), size_of(second_of(both))), largest);
        }
        const Floats unit = power_of_two_from(largest / kLargest), inverse = 1.f / unit;
        for (int first = 0; first < pairs; first += kStretchPairs) {
            Floats squares{};
            for (int pair = first; pair < std::min(first + kStretchPairs, pairs); ++pair) {
                const Pairs both = load<Pairs>(plain + pair * kPanelColumns);
                const Floats a = first_of(both) * inverse, b = second_of(both) * inverse;
                squares += mul_add(a, a, b * b);
            }
            longest = larger(squares, longest);
        }
        for (int lane = 0; lane < kLanes; ++lane) longest[lane] = std::sqrt(longest[lane]);
        return unit * power_of_two_from(longest / kWeightsLength);
    }
};

}  // namespace aviary::AVIARY_ISA
