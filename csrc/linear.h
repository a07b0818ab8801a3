// Products with packed bfloat16 matrices, with the norm before and the activation or residual after.
//
// Every output is one chain of multiply-adds over its inputs, first to last. Tile shapes and
// threads decide only which chains run together, so a row never depends on its neighbours.
#pragma once

#include <cmath>
#include <type_traits>

#include "step.h"

namespace aviary::AVIARY_ISA {

constexpr int kPanelVectors = 4;
constexpr int kPanelColumns = kPanelVectors * kLanes;
constexpr int kTileRows = 6;
// AVX-512 multiplies bfloat16 pairs directly. The others widen the weights and keep float inputs.
constexpr bool kPairedInputs = kLanes == 16;
using Input = std::conditional_t<kPairedInputs, uint16_t, float>;

// Laid out [panel][input pair][column]. In a gated matrix, gate and up vectors alternate.
struct Matrix {
    const uint32_t* data;
    int panels, pairs;

    const uint32_t* panel(int index) const { return data + size_t(index) * pairs * kPanelColumns; }
};

enum class Finish { store, add, gate };

struct Linear {
    Rows x;
    Matrix weight;
    const float* bias;  // In the order of the packed columns, or null.
    const float* norm;  // RMS norm scales, padded like a row, or null.
    float epsilon;
    Finish finish;
    Rows out;

    void operator()(Step& step) const {
        if (step.rows == 0) return;
        const Input* inputs = reinterpret_cast<const Input*>(x.data);
        size_t stride = x.stride;
        if (norm || kPairedInputs) {
            stride = 2 * weight.pairs + kCacheLine / sizeof(Input);  // Keeps rows out of one cache set.
            Input* prepared = step.scratch.get<Input>(step.rows * stride);
            step.for_each_row([&](int row) { prepare(x[row], prepared + row * stride); });
            inputs = prepared;
        }
        // Many rows go in bands, so that a band's inputs stay in the cache and pieces stay short.
        const int tiles = divide_up(step.rows, kTileRows), bands = divide_up(tiles, kBandTiles);
        step.pool.run(bands * weight.panels, [&](int piece) {
            const int band = piece / weight.panels, panel = piece % weight.panels;
            const int first = tiles * band / bands, last = tiles * (band + 1) / bands;
            multiply_panel(inputs, stride, panel, step.rows * first / tiles, step.rows * last / tiles);
        });
    }

private:
    static constexpr int kBandTiles = 12;
    static constexpr int kStreamAheadBytes = 2048;

    // The weights to fetch while a tile runs: `step` more bytes for each input pair.
    struct Prefetch {
        const char* at;
        int step;
    };

    void prepare(const float* row, Input* to) const {
        const int width = 2 * weight.pairs;
        float factor = 1;
        if (norm) {
            Floats squares{};
            for (int i = 0; i < x.width; i += kLanes) squares = mul_add(load(row + i), load(row + i), squares);
            factor = 1 / std::sqrt(sum_of(squares) / x.width + epsilon);
        }
        for (int i = 0; i < width; ++i) {
            const float value = norm ? row[i] * factor * norm[i] : row[i];
            to[i] = kPairedInputs ? to_bfloat16(value) : value;
        }
    }

    void multiply_panel(const Input* inputs, size_t stride, int panel, int begin, int end) const {
        constexpr int kPairBytes = kPanelColumns * 4;
        const int tiles = divide_up(end - begin, kTileRows);
        // With 16 registers, more than two rows take a panel in two halves.
        const int passes = tiles * (kPairedInputs || end - begin <= 2 ? 1 : 2);
        // One pass streams from memory. Several hide the fetch of the next panel behind their arithmetic.
        Prefetch ahead{reinterpret_cast<const char*>(weight.panel(panel + 1)), divide_up(kPairBytes, passes)};
        if (passes == 1) ahead.at = reinterpret_cast<const char*>(weight.panel(panel)) + kStreamAheadBytes;
        for (int index = 0; index < tiles; ++index) {
            const int row = begin + (end - begin) * index / tiles;
            with_constant<kTileRows>(begin + (end - begin) * (index + 1) / tiles - row, [&]<int Height>() {
                constexpr int kVectors = kPairedInputs || Height <= 2 ? kPanelVectors : kPanelVectors / 2;
                for (int vector = 0; vector < kPanelVectors; vector += kVectors) {
                    tile<Height, kVectors>(inputs + row * stride, stride, row, panel, vector, ahead);
                    ahead.at += ahead.step * weight.pairs;
                }
            });
        }
    }

    template <int Height, int Vectors>
    [[gnu::noinline]] void tile(const Input* in, size_t stride, int row, int panel, int vector, Prefetch ahead) const {
        constexpr int kLines = divide_up(Vectors * sizeof(Pairs), kCacheLine);
        Floats sums[Height][Vectors] = {};
        const uint32_t* weights = weight.panel(panel) + vector * kLanes;
        for (const Input* end = in + 2 * weight.pairs; in < end; in += 2, weights += kPanelColumns) {
            AVIARY_UNROLL for (int line = 0; line < kLines; ++line) __builtin_prefetch(ahead.at + line * kCacheLine, 0, 2);
            ahead.at += ahead.step;
            accumulate(sums, in, stride, weights);
        }
        const int column = panel * kPanelColumns + vector * kLanes;
        AVIARY_UNROLL for (int r = 0; r < Height; ++r) {
            AVIARY_UNROLL for (int v = 0; v < Vectors; v += 2)
                write(out[row + r], column + v * kLanes, sums[r][v], sums[r][v + 1]);
        }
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
                column[v] = half ? second_of(pairs) : first_of(pairs);
            }
            AVIARY_UNROLL for (int r = 0; r < Height; ++r) {
                const Floats value = splat(in[r * stride + half]);
                AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = mul_add(column[v], value, sums[r][v]);
            }
        }
    }

    AVIARY_INLINE void write(float* row, int column, Floats left, Floats right) const {
        if (bias) {
            left += load(bias + column);
            right += load(bias + column + kLanes);
        }
        if (finish == Finish::gate) return store(row + column / 2, left / (1.f + exp(-left)) * right);
        if (finish == Finish::add) {
            left += load(row + column);
            right += load(row + column + kLanes);
        }
        store(row + column, left);
        store(row + column + kLanes, right);
    }
};

// Reads embeddings out of a packed matrix, so that tied weights are kept once.
struct Embed {
    Matrix table;
    int first_token, num_tokens;  // This rank's share of the vocabulary. Other tokens give zeros.
    Rows out;

    void operator()(Step& step) const {
        step.for_each_row([&](int row) {
            const int column = step.batch.tokens[row] - first_token;
            std::fill_n(out[row], out.stride, 0.f);
            if (column < 0 || column >= num_tokens) return;
            const uint32_t* pairs = table.panel(column / kPanelColumns) + column % kPanelColumns;
            for (int i = 0; i < out.width; ++i) out[row][i] = from_bfloat16(pairs[i / 2 * kPanelColumns] >> i % 2 * 16);
        });
    }
};

}  // namespace aviary::AVIARY_ISA
