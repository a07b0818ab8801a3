// Products with packed bfloat16 matrices.
//
// Every output is one chain of multiply-adds over its inputs, first to last. Tile shapes and
// threads decide only which chains run together, so a row never depends on its neighbours.
#pragma once

#include <type_traits>

#include "product.h"

namespace aviary::AVIARY_ISA {

// AVX-512 multiplies bfloat16 pairs directly. The others widen the weights and keep float inputs.
constexpr bool kPairedInputs = kLanes == 16;
using Input = std::conditional_t<kPairedInputs, uint16_t, float>;

// Laid out [panel][input pair][column].
struct Matrix {
    const uint32_t* data;
    int panels, pairs;

    const uint32_t* panel(int index) const { return data + size_t(index) * pairs * kPanelColumns; }

    float at(int column, int input) const {
        return from_bfloat16(panel(column / kPanelColumns)[input / 2 * kPanelColumns + column % kPanelColumns] >> input % 2 * 16);
    }
};

struct Linear {
    Product product;
    Matrix weight;

    void operator()(Step& step) const {
        if (step.rows == 0) return;
        const Input* inputs = reinterpret_cast<const Input*>(product.x.data);
        size_t stride = product.x.stride;
        if (product.norm.scales || kPairedInputs) {
            stride = 2 * weight.pairs + kCacheLine / sizeof(Input);  // Keeps rows out of one cache set.
            Input* prepared = step.scratch.get<Input>(step.rows * stride);
            step.for_each_row([&](int row) { prepare(product.x[row], prepared + row * stride); });
            inputs = prepared;
        }
        for_each_panel(step, weight.panels, stride * sizeof(Input), [&](int panel, int begin, int end) {
            for_each_tile(begin, end, weight.panel(panel), weight.pairs, kPanelColumns * 4, [&]<int Height, int Vectors>(const Tile& tile) {
                multiply<Height, Vectors>(tile, inputs, stride, panel);
                if (tile.end_pair == weight.pairs) product.write(tile, Height, Vectors, panel, [](int, int, Floats sum) { return sum; });
            });
        });
    }

private:
    void prepare(const float* row, Input* to) const {
        const auto normed = product.norm.of(row, product.x.width);
        for (int i = 0; i < 2 * weight.pairs; i += kLanes) {
            const Floats values = normed.at(i);
            for (int lane = 0; lane < kLanes; ++lane) to[i + lane] = kPairedInputs ? to_bfloat16(values[lane]) : values[lane];
        }
    }

    template <int Height, int Vectors>
    [[gnu::noinline]] void multiply(const Tile& tile, const Input* inputs, size_t stride, int panel) const {
        constexpr int kLines = divide_up(Vectors * sizeof(Pairs), kCacheLine);
        Floats sums[Height][Vectors];
        tile.resume(sums);
        const uint32_t* weights = weight.panel(panel) + tile.first_pair * kPanelColumns + tile.vector * kLanes;
        const Input *in = inputs + tile.row * stride + 2 * tile.first_pair, *end = inputs + tile.row * stride + 2 * tile.end_pair;
        for (const char* ahead = tile.prefetch; in < end; in += 2, weights += kPanelColumns, ahead += tile.prefetch_step) {
            AVIARY_UNROLL for (int line = 0; line < kLines; ++line) __builtin_prefetch(ahead + line * kCacheLine, 0, 2);
            accumulate(sums, in, stride, weights);
        }
        tile.carry(sums);
    }

    template <int Height, int Vectors>
    AVIARY_INLINE static void accumulate(Floats (&sums)[Height][Vectors], const uint16_t* in, size_t stride, const uint32_t* weights) {
        AVIARY_UNROLL for (int r = 0; r < Height; ++r) {
            const Pairs pair = load<uint32_t>(in + r * stride) + Pairs{};
            AVIARY_UNROLL for (int v = 0; v < Vectors; ++v)
                sums[r][v] = dot_pairs(load<Pairs>(weights + v * kLanes), pair, sums[r][v]);
        }
    }

    template <int Height, int Vectors>
    AVIARY_INLINE static void accumulate(Floats (&sums)[Height][Vectors], const float* in, size_t stride, const uint32_t* weights) {
        AVIARY_UNROLL for (int half = 0; half < 2; ++half) {
            asm("" : "+r"(weights));  // Load the pairs again: keeping them would spill a sum.
            Floats column[Vectors];
            AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) {
                const auto pairs = load<Pairs>(weights + v * kLanes);
                column[v] = half ? second_in_place(pairs) : first_of(pairs);
            }
            AVIARY_UNROLL for (int r = 0; r < Height; ++r) {
                const Floats value = splat(in[r * stride + half]);
                AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) mul_add_in_place(column[v], value, sums[r][v]);
            }
        }
    }
};

}  // namespace aviary::AVIARY_ISA
