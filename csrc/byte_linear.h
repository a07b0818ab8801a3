// Products of int8 matrices and 8-bit inputs, at twice the rate of bfloat16.
//
// The rotation spreads an outlier over its group, and each stretch of a row has a unit of its own. A
// stretch's sum is exact, and stretches are added first to last, so a row never depends on its neighbours.
#pragma once

#include "hadamard.h"

namespace aviary::AVIARY_ISA {

// Laid out [panel][four inputs][column][4], each plus kByteBias.
struct ByteMatrix {
    static constexpr int kLineBytes = 4 * kPanelColumns;

    const int8_t* data;
    const float* scales;
    Rotation rotation;
    int panels, quads;

    const int8_t* lines(int panel) const { return data + size_t(panel) * quads * kLineBytes; }

    void read_column(int column, float* to) const {
        const int8_t* bytes = lines(column / kPanelColumns) + column % kPanelColumns * 4;
        for (int i = 0; i < 4 * quads; ++i) to[i] = scales[column] * int8_t(bytes[i / 4 * kLineBytes + i % 4] ^ kByteBias);
        rotation.restore(to, 4 * quads);
    }
};

struct ByteLinear {
    Product product;
    ByteMatrix weight;

    void operator()(Step& step) const {
        if (step.rows == 0) return;
        // A row's quads, then its stretches.
        const int words = weight.quads + divide_up(weight.quads, kStretchQuads) * sizeof(Stretch) / 4;
        const size_t stride = row_stride(words);
        uint32_t* inputs = step.scratch.get<uint32_t>(step.rows * stride);
        step.for_each_row([&](int row) { round_row(product.x[row], inputs + row * stride); });
        for_each_panel(step, weight.panels, stride * 4, [&](int panel, int begin, int end) {
            for_each_tile(begin, end, {weight.lines(panel), weight.quads, ByteMatrix::kLineBytes, kStretchQuads}, [&]<int Height, int Vectors>(const Tile& tile) {
                const uint32_t* in = inputs + tile.row * stride;
                if (tile.end_line == weight.quads) product.claim(tile, Height, Vectors, panel);
                if (tile.prefetch_step > kCacheLine) multiply<Height, ByteMatrix::kLineBytes>(tile, in, stride, panel);
                else multiply<Height, 1>(tile, in, stride, panel);
                if (tile.end_line < weight.quads) return;
                product.write(tile, Height, Vectors, panel, [&](int, int column, Floats sum) { return sum * load(weight.scales + column); });
            });
        });
    }

protected:
    static constexpr int kStretchQuads = 64;

    struct Stretch {
        float unit;
        int32_t start;  // What cancels the weights' bias.
    };

    void round_row(const float* row, uint32_t* to) const {
        const auto normed = product.norm.of(row, product.x.width);
        Stretch* stretch = reinterpret_cast<Stretch*>(to + weight.quads);
        for (int first = 0; first < weight.quads; first += kStretchQuads) {
            const int count = 4 * std::min(kStretchQuads, weight.quads - first);
            alignas(kCacheLine) float values[4 * kStretchQuads];
            weight.rotation.apply(normed, 4 * first, count, values);
            Floats largest = splat(1e-30f), total{};
            for (int i = 0; i < count; i += kLanes) largest = larger(larger(load(values + i), -load(values + i)), largest);
            const float unit = max_of(largest) / 127, inverse = 1 / unit;
            for (int i = 0; i < count; i += kLanes) {
                const Floats scaled = load(values + i) * inverse;
                store(to + first + i / 4, round_to_bytes(scaled));
                total += scaled + kRounder - kRounder;
            }
            const float start = -kByteBias * sum_of(total);
            *stretch++ = {start == start ? unit : start, start == start ? int32_t(start) : 0};  // A NaN stays one.
        }
    }

    template <int Height, int Fetched>
    [[gnu::noinline]] void multiply(const Tile& tile, const uint32_t* inputs, size_t stride, int panel) const {
        const int8_t* weights = weight.lines(panel) + tile.first_line * ByteMatrix::kLineBytes;
        const char* ahead = tile.prefetch;
        const size_t step = tile.prefetch_step;
        Floats* carried = tile.carried;
        for (int first = tile.first_line; first < tile.end_line; first += kStretchQuads) {
            const uint32_t* stretches = inputs + weight.quads + first / kStretchQuads * sizeof(Stretch) / 4;
            Ints sums[Height][kPanelVectors];
            AVIARY_UNROLL for (int r = 0; r < Height; ++r) {
                AVIARY_UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = load<Stretch>(stretches + r * stride).start + Ints{};
            }
            const uint32_t *in = inputs + first, *end = inputs + std::min(first + kStretchQuads, tile.end_line);
            do {
                fetch<Fetched>(ahead);
                Bytes columns[kPanelVectors];
                AVIARY_UNROLL for (int v = 0; v < kPanelVectors; ++v) columns[v] = load<Bytes>(weights + v * sizeof(Bytes));
                AVIARY_UNROLL for (int r = 0; r < Height; ++r) {
                    const auto quad = (Bytes)(in[r * stride] + Pairs{});
                    AVIARY_UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = dot_bytes(columns[v], quad, sums[r][v]);
                }
                weights += ByteMatrix::kLineBytes, ahead += step;
            } while (++in < end);
            AVIARY_UNROLL for (int r = 0; r < Height; ++r) {
                const Floats unit = splat(load<Stretch>(stretches + r * stride).unit);
                AVIARY_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
                    Floats& total = carried[r * kPanelVectors + v];
                    total = mul_add(__builtin_convertvector(sums[r][v], Floats), unit, first ? total : Floats{});
                }
            }
        }
    }
};

}  // namespace aviary::AVIARY_ISA
