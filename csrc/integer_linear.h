// Products with int4 matrices, and with int8 ones where bytes cannot be multiplied directly.
// aviary/kernels/quantize.py defines the two formats.
//
// Both decode to 16-bit integers with one scale a column, and a row of inputs is rounded to 16 bits with
// one scale of its own. The sums are then exact, so their order cannot matter.
#pragma once

#include "product.h"

namespace aviary::AVIARY_ISA {

constexpr int kGroupPairs = kGroupInputs / 2;

// Laid out [panel][input pair][column][2].
struct Int8Matrix {
    static constexpr int kLargest = 127;
    static constexpr int kLineBytes = kPanelColumns * 2;

    const int8_t* data;
    const float* scales;
    int panels, pairs;

    const int8_t* lines(int panel) const { return data + size_t(panel) * pairs * kLineBytes; }

    void read_column(int column, float* to) const {
        const int8_t* bytes = lines(column / kPanelColumns) + column % kPanelColumns * 2;
        for (int i = 0; i < 2 * pairs; ++i) to[i] = scales[column] * bytes[i / 2 * kLineBytes + i % 2];
    }

    struct Reader {
        const int8_t* at;

        AVIARY_INLINE void begin_group() {}
        AVIARY_INLINE Shorts vector(int index) const { return widen_bytes(at + index * 2 * kLanes); }
        AVIARY_INLINE void next_pair() { at += kLineBytes; }
    };
};

// Laid out [panel][group]. A group has a step and an offset byte for each column, and then one vector for
// each input pair, whose four nibbles a value belong to the panel's four vectors.
struct Int4Matrix {
    static constexpr int kLargest = 1200;
    static constexpr int kLineBytes = (kPanelColumns * 2 + kGroupPairs * sizeof(Shorts)) / kGroupPairs;

    const int8_t* data;
    const float* scales;
    int panels, pairs;

    const int8_t* lines(int panel) const { return data + size_t(panel) * pairs * kLineBytes; }

    struct Reader {
        const int8_t* at;
        Shorts steps[kPanelVectors], offsets[kPanelVectors];

        AVIARY_INLINE void begin_group() {
            AVIARY_UNROLL for (int v = 0; v < kPanelVectors; ++v, at += 2 * kLanes) {
                const Pairs header = (Pairs)widen_shorts(at) & 0xffff;
                const auto doubled = (Shorts)(header | header << 16);
                steps[v] = doubled & 0xff;
                offsets[v] = doubled >> 8 << 3;
            }
        }

        AVIARY_INLINE Shorts vector(int index) const {
            return (load<Shorts>(at) >> 4 * index & 15) * steps[index] + offsets[index];
        }

        AVIARY_INLINE void next_pair() { at += sizeof(Shorts); }
    };
};

// A run of int4 pairs that has been decoded once, for several passes.
struct ShortsReader {
    const Shorts* at;

    AVIARY_INLINE void begin_group() {}
    AVIARY_INLINE Shorts vector(int index) const { return at[index]; }
    AVIARY_INLINE void next_pair() { at += kPanelVectors; }
};

template <class Matrix>
struct IntegerLinear {
    Product product;
    Matrix weight;

    void operator()(Step& step) const {
        if (step.rows == 0) return;
        // A row's pairs, then its scale. The rest of that line keeps rows out of one cache set.
        const size_t stride = weight.pairs + kCacheLine / sizeof(uint32_t);
        uint32_t* inputs = step.scratch.get<uint32_t>(step.rows * stride);
        step.for_each_row([&](int row) { round_row(product.x[row], inputs + row * stride); });
        for_each_panel(step, weight.panels, stride * sizeof(uint32_t), [&](int panel, int begin, int end) {
            Shorts decoded[kLongRun * kPanelVectors];
            for_each_tile(begin, end, {weight.lines(panel), weight.pairs, Matrix::kLineBytes, kGroupPairs}, [&]<int Height, int Vectors>(const Tile& tile) {
                const int8_t* packed = weight.lines(panel) + tile.first_line * Matrix::kLineBytes;
                const auto with = [&](auto reader) { multiply<Height, Vectors>(tile, inputs + tile.row * stride, stride, reader); };
                if constexpr (std::is_same_v<Matrix, Int8Matrix>) {
                    with(Int8Matrix::Reader{packed + tile.vector * 2 * kLanes});
                } else if (Vectors == kPanelVectors && end - begin == Height) {
                    with(Int4Matrix::Reader{packed});
                } else {
                    if (tile.row == begin && tile.vector == 0) decode(packed, tile.end_line - tile.first_line, decoded);
                    with(ShortsReader{decoded + tile.vector});
                }
                if (tile.end_line < weight.pairs) return;
                product.write(tile, Height, Vectors, panel, [&](int row, int column, Floats sum) {
                    const float unit = load<float>(inputs + row * stride + weight.pairs);
                    return __builtin_convertvector((Ints)sum, Floats) * (load(weight.scales + column) * unit);
                });
            });
        });
    }

private:
    void round_row(const float* row, uint32_t* to) const {
        const int width = 2 * weight.pairs;
        const auto normed = product.norm.of(row, product.x.width);
        Floats largest{}, total{};
        for (int i = 0; i < width; i += kLanes) {
            const Floats size = larger(normed.at(i), -normed.at(i));
            largest = larger(size, largest);
            total += size;
        }
        // Each value must fit 16 bits, and their sum times the largest weight, 32. Rounding may add to each.
        const float most_total = 0x1.fp30f / Matrix::kLargest - width / 2;
        const float unit = std::max({sum_of(total) / most_total, max_of(largest) / 32767, 1e-30f});
        for (int i = 0; i < width; i += kLanes) store(to + i / 2, round_to_shorts(normed.at(i) * (1 / unit)));
        store(to + weight.pairs, unit);
    }

    [[gnu::noinline]] static void decode(const int8_t* packed, int pairs, Shorts* to) {
        Int4Matrix::Reader reader{packed};
        for (const Shorts* end = to + pairs * kPanelVectors; to < end;) {
            reader.begin_group();
            for (int pair = 0; pair < kGroupPairs; ++pair, reader.next_pair()) {
                AVIARY_UNROLL for (int v = 0; v < kPanelVectors; ++v) *to++ = reader.vector(v);
            }
        }
    }

    template <int Height, int Vectors, class Reader>
    [[gnu::noinline]] void multiply(const Tile& tile, const uint32_t* inputs, size_t stride, Reader reader) const {
        Ints sums[Height][Vectors];
        tile.resume(sums);
        const uint32_t* in = inputs + tile.first_line;
        const char* ahead = tile.prefetch;
        while (in < inputs + tile.end_line) {
            reader.begin_group();
            _Pragma("GCC unroll 2") for (int pair = 0; pair < kGroupPairs; ++pair, ++in, reader.next_pair()) {
                fetch<Matrix::kLineBytes * Vectors / kPanelVectors>(ahead);
                ahead += tile.prefetch_step;
                Shorts column[Vectors];
                AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) column[v] = reader.vector(v);
                AVIARY_UNROLL for (int r = 0; r < Height; ++r) {
                    const auto values = (Shorts)(in[r * stride] + Pairs{});
                    AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = dot_shorts(column[v], values, sums[r][v]);
                }
            }
        }
        tile.carry(sums);
    }
};

}  // namespace aviary::AVIARY_ISA
