// Products with int8 and int4 matrices. aviary/kernels/quantize.py defines the two formats.
//
// Both decode to 16-bit integers with one scale a column, and a row of inputs is rounded to 16 bits with
// one scale of its own. The sums are then exact, so their order cannot matter, and the outliers that
// ruin 8-bit inputs cost nothing.
#pragma once

#include "product.h"

namespace aviary::AVIARY_ISA {

constexpr int kGroupPairs = 16;

// Laid out [panel][input pair][column][2].
struct Int8Matrix {
    static constexpr int kLargest = 127;
    static constexpr int kPairBytes = kPanelColumns * 2;

    const int8_t* data;
    const float* scales;
    int panels, pairs;

    const int8_t* panel(int index) const { return data + size_t(index) * pairs * kPairBytes; }

    float at(int column, int input) const {
        return scales[column] * panel(column / kPanelColumns)[input / 2 * kPairBytes + column % kPanelColumns * 2 + input % 2];
    }

    struct Reader {
        const int8_t* at;

        AVIARY_INLINE void begin_group() {}
        AVIARY_INLINE Shorts vector(int index) const { return widen_bytes(at + index * 2 * kLanes); }
        AVIARY_INLINE void next_pair() { at += kPairBytes; }
    };
};

// Laid out [panel][group]. A group has a step and an offset byte for each column, and then one vector for
// each input pair, whose four nibbles a value belong to the panel's four vectors.
struct Int4Matrix {
    static constexpr int kLargest = 1200;
    static constexpr int kPairBytes = (kPanelColumns * 2 + kGroupPairs * sizeof(Shorts)) / kGroupPairs;

    const int8_t* data;
    const float* scales;
    int panels, pairs;

    const int8_t* panel(int index) const { return data + size_t(index) * pairs * kPairBytes; }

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

// A panel that has been decoded once, for many rows.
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
        for_each_panel(step, weight.panels, kBandTiles, [&](int panel, int begin, int end) {
            const int8_t* packed = weight.panel(panel);
            const Shorts* decoded = !kIsInt8 && end - begin >= kDecodeFromRows ? decode(packed) : nullptr;
            for_each_tile(begin, end, packed, weight.pairs, Matrix::kPairBytes, [&]<int Height, int Vectors>(int row, int vector, Prefetch ahead) {
                const Tile place{inputs + row * stride, stride, row, panel * kPanelColumns + vector * kLanes, ahead};
                if (decoded) return tile<Height, Vectors>(place, ShortsReader{decoded + vector});
                if constexpr (kIsInt8) tile<Height, Vectors>(place, Int8Matrix::Reader{packed + vector * 2 * kLanes});
                else if constexpr (Vectors == kPanelVectors) tile<Height, Vectors>(place, Int4Matrix::Reader{packed});
            });
        });
    }

private:
    static constexpr bool kIsInt8 = std::is_same_v<Matrix, Int8Matrix>;
    static constexpr int kBandTiles = 24;
    // int4 decodes in registers while one tile takes the whole panel. Widening int8 is free.
    static constexpr int kDecodeFromRows = kLanes == 16 ? kTileRows + 1 : 3;

    struct Tile {
        const uint32_t* inputs;
        size_t stride;
        int row, column;
        Prefetch ahead;
    };

    void round_row(const float* row, uint32_t* to) const {
        const int width = 2 * weight.pairs;
        const auto value_at = [&](int i) { return product.norm ? load(row + i) * load(product.norm + i) : load(row + i); };
        Floats largest{}, total{};
        for (int i = 0; i < width; i += kLanes) {
            const Floats size = larger(value_at(i), -value_at(i));
            largest = larger(size, largest);
            total += size;
        }
        // Each value must fit 16 bits, and their sum times the largest weight, 32. Rounding may add to each.
        const float most_total = 0x1.fp30f / Matrix::kLargest - width / 2;
        const float unit = std::max({sum_of(total) / most_total, max_of(largest) / 32767, 1e-30f});
        for (int i = 0; i < width; i += kLanes) store(to + i / 2, round_to_shorts(value_at(i) * (1 / unit)));
        store(to + weight.pairs, unit * product.norm_factor(row));
    }

    [[gnu::noinline]] const Shorts* decode(const int8_t* packed) const {
        thread_local Scratch scratch;
        Shorts* const decoded = scratch.get<Shorts>(weight.pairs * kPanelVectors);
        typename Matrix::Reader reader{packed};
        for (Shorts* to = decoded; to < decoded + weight.pairs * kPanelVectors;) {
            reader.begin_group();
            for (int pair = 0; pair < kGroupPairs; ++pair, reader.next_pair()) {
                AVIARY_UNROLL for (int v = 0; v < kPanelVectors; ++v) *to++ = reader.vector(v);
            }
        }
        return decoded;
    }

    template <int Height, int Vectors, class Reader>
    [[gnu::noinline]] void tile(const Tile& place, Reader reader) const {
        constexpr int kLines = divide_up(Matrix::kPairBytes * Vectors / kPanelVectors, kCacheLine);
        Ints sums[Height][Vectors] = {};
        const size_t stride = place.stride;
        const uint32_t* in = place.inputs;
        Prefetch ahead = place.ahead;
        for (const uint32_t* end = in + weight.pairs; in < end;) {
            reader.begin_group();
            _Pragma("GCC unroll 2") for (int pair = 0; pair < kGroupPairs; ++pair, ++in, reader.next_pair()) {
                AVIARY_UNROLL for (int line = 0; line < kLines; ++line) __builtin_prefetch(ahead.at + line * kCacheLine, 0, 2);
                ahead.at += ahead.step;
                Shorts column[Vectors];
                AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) column[v] = reader.vector(v);
                AVIARY_UNROLL for (int r = 0; r < Height; ++r) {
                    const auto values = (Shorts)(in[r * stride] + Pairs{});
                    AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = dot_shorts(column[v], values, sums[r][v]);
                }
            }
        }
        AVIARY_UNROLL for (int r = 0; r < Height; ++r) {
            const auto scaled = [&](Ints sum, int column) {
                return __builtin_convertvector(sum, Floats) * (load(weight.scales + column) * load<float>(in + r * stride));
            };
            AVIARY_UNROLL for (int v = 0; v < Vectors; v += 2) {
                const int column = place.column + v * kLanes;
                product.write(place.row + r, column, scaled(sums[r][v], column), scaled(sums[r][v + 1], column + kLanes));
            }
        }
    }
};

}  // namespace aviary::AVIARY_ISA
