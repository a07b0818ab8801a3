// bfloat16 matrices in fixed point, for AVX2. It has no bfloat16 product, but multiplies 16-bit integers at up to
// twice the rate of floats.
//
// A column's unit is a power of two, so a weight keeps all of its bits unless it is under 128 units. A weight is
// then eight bits, a shift and a sign: 12 bits. Each stretch of a row's inputs has a unit of its own. A stretch's
// sum is exact, and stretches are added first to last, so a row never depends on its neighbours.
#pragma once

#include "product.h"

#if defined(AVIARY_AVX2)
namespace aviary::AVIARY_ISA {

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
        const __m256i factors = _mm256_broadcastsi128_si256(_mm_setr_epi8(1, 2, 4, 8, 16, 32, 64, 0, -1, -2, -4, -8, -16, -32, -64, 0));
        const Words nibbles = load<Words>(line + 2 * sizeof(Bytes)) >> vector / 2 * 4 & 0x0f0f;
        const Words magnitudes = load<Words>(line + vector / 2 * sizeof(Bytes)) & (vector % 2 ? Words{} + 0xff00 : Words{} + 0x00ff);
        return (Shorts)_mm256_maddubs_epi16((__m256i)magnitudes, _mm256_shuffle_epi8(factors, (__m256i)nibbles));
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

struct FixedLinear {
    Product product;
    FixedMatrix weight;

    void operator()(Step& step) const {
        if (step.rows == 0) return;
        // A row's pairs, then its units. An odd number of lines keeps rows out of one cache set.
        const size_t stride = (divide_up(weight.pairs + divide_up(weight.pairs, kStretchPairs), kCacheLine / 4) | 1) * (kCacheLine / 4);
        uint32_t* inputs = step.scratch.get<uint32_t>(step.rows * stride);
        step.for_each_row([&](int row) { round_row(product.x[row], inputs + row * stride); });
        for_each_panel(step, weight.panels, stride * 4, [&](int panel, int begin, int end) {
            Shorts kept[kLongRun * kPanelVectors];
            for_each_tile(begin, end, {weight.lines(panel), weight.pairs, FixedMatrix::kLineBytes, kStretchPairs}, [&]<int Height, int Vectors>(const Tile& tile) {
                const uint32_t* in = inputs + tile.row * stride;
                const int8_t* line = weight.lines(panel) + tile.first_line * FixedMatrix::kLineBytes;
                if (tile.end_line == weight.pairs) product.claim(tile, Height, Vectors, panel);
                if constexpr (Vectors == kPanelVectors) {
                    multiply<Height, Vectors, FixedMatrix::kLineBytes>(tile, in, stride, Decoding{line});
                } else {
                    if (tile.row == begin && tile.vector == 0) decode(line, tile.end_line - tile.first_line, kept);
                    multiply<Height, Vectors, 1>(tile, in, stride, Decoded{kept + tile.vector});
                }
                if (tile.end_line < weight.pairs) return;
                product.write(tile, Height, Vectors, panel, [&](int, int column, Floats sum) { return sum * load(weight.scales + column); });
            });
        });
    }

private:
    static constexpr int kStretchPairs = FixedMatrix::kStretchPairs;

    struct Decoding {
        const int8_t* line;

        AVIARY_INLINE Shorts vector(int index) const { return FixedMatrix::decode(line, index); }
        AVIARY_INLINE void next() { line += FixedMatrix::kLineBytes; }
    };

    struct Decoded {
        const Shorts* line;

        AVIARY_INLINE Shorts vector(int index) const { return line[index]; }
        AVIARY_INLINE void next() { line += kPanelVectors; }
    };

    [[gnu::noinline]] static void decode(const int8_t* line, int count, Shorts* __restrict to) {
        for (; count--; line += FixedMatrix::kLineBytes) {
            AVIARY_UNROLL for (int v = 0; v < kPanelVectors; ++v) *to++ = FixedMatrix::decode(line, v);
        }
    }

    void round_row(const float* row, uint32_t* to) const {
        const auto normed = product.norm.of(row, product.x.width);
        for (int first = 0; first < weight.pairs; first += kStretchPairs) {
            const int count = 2 * std::min(kStretchPairs, weight.pairs - first) / kLanes;
            Floats values[2 * kStretchPairs / kLanes], largest = splat(1e-30f), squares{};
            for (int i = 0; i < count; ++i) largest = larger(size_of(values[i] = normed.at(2 * first + i * kLanes)), largest);
            const float most = max_of(largest);
            for (int i = 0; i < count; ++i) values[i] *= 1 / most, squares = mul_add(values[i], values[i], squares);
            const float share = std::max(std::sqrt(sum_of(squares)) / FixedMatrix::kInputsLength, 1.f / 32767);  // A NaN stays one.
            for (int i = 0; i < count; i += 2) store(to + first + i * kLanes / 2, round_to_shorts(values[i] * (1 / share), values[i + 1] * (1 / share)));
            store(to + weight.pairs + first / kStretchPairs, most * share);
        }
    }

    template <int Height, int Vectors, int Fetched, class Reader>
    [[gnu::noinline]] void multiply(const Tile& tile, const uint32_t* inputs, size_t stride, Reader reader) const {
        const char* ahead = tile.prefetch;
        const size_t step = tile.prefetch_step;
        Floats* carried = tile.carried;
        for (int first = tile.first_line; first < tile.end_line; first += kStretchPairs) {
            Ints sums[Height][Vectors] = {};
            const uint32_t *in = inputs + first, *end = inputs + std::min(first + kStretchPairs, tile.end_line);
            do {
                fetch<Fetched>(ahead);
                Shorts columns[Vectors];
                AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) columns[v] = reader.vector(v);
                AVIARY_UNROLL for (int r = 0; r < Height; ++r) {
                    const auto pair = (Shorts)(in[r * stride] + Pairs{});
                    AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = dot_shorts(columns[v], pair, sums[r][v]);
                }
                reader.next(), ahead += step;
            } while (++in < end);
            AVIARY_UNROLL for (int r = 0; r < Height; ++r) {
                const Floats unit = splat(load<float>(inputs + r * stride + weight.pairs + first / kStretchPairs));
                AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) {
                    Floats& total = carried[r * kPanelVectors + v];
                    total = mul_add(__builtin_convertvector(sums[r][v], Floats), unit, first ? total : Floats{});
                }
            }
        }
    }
};

}  // namespace aviary::AVIARY_ISA
#endif
