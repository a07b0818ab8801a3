// Products with matrices in fixed point.
//
// Each stretch of a row's inputs has a unit of its own. A stretch's sum is exact, and stretches are added first to
// last, so a row never depends on its neighbours.
#pragma once

#include "crossed.h"
#include "fixed_matrix.h"

namespace aviary::AVIARY_ISA {

struct FixedLinear {
    Product product;
    FixedMatrix weight;

    void operator()(Step& step) const {
        if (step.rows == 0) return;
        // A row's pairs, then its stretches.
        const int words = weight.pairs + divide_up(weight.pairs, kStretchPairs) * sizeof(Stretch) / 4;
        const size_t stride = row_stride(words);
        uint32_t* inputs = step.scratch.get<uint32_t>(step.rows * stride);
        step.for_each_row([&](int row) { round_row(product.x[row], inputs + row * stride); });
        for_each_panel(step, weight.panels, stride * 4, [&](int panel, int begin, int end) { multiply_panel(inputs, stride, panel, begin, end); });
    }

private:
    static constexpr int kStretchPairs = FixedMatrix::kStretchPairs, kRows = kCrosses ? kCrossedRows : kTileRows;
    static constexpr int kStepLines = kCrosses ? 2 : 1;
    static constexpr int kMostStreamedRows = kCrosses ? 2 * kRows : 2;  // For more, it pays to keep the decoded lines.
    static constexpr float kLargestInput = kCrosses ? 32767 - FixedMatrix::kLargest : 32767;
    static constexpr float kLeastUnit = 1e-20f;  // Inputs of a few units have squares that a float cannot hold.

    struct Stretch {
        float unit;
        uint32_t excess;
    };

    struct Decoded {
        Shorts lines[kStretchPairs][kPanelVectors];
        Pairs excess[kPanelVectors];
    };

    Stretch stretch_of(const uint32_t* row, int first) const { return load<Stretch>(row + weight.pairs + first / kStretchPairs * sizeof(Stretch) / 4); }

    void round_row(const float* row, uint32_t* to) const {
        const auto normed = product.norm.of(row, product.x.width);
        Stretch* stretches = reinterpret_cast<Stretch*>(to + weight.pairs);
        // Each unit is a long chain of steps, so all are found before the first is used.
        for (int first = 0; first < weight.pairs; first += kStretchPairs) {
            Floats largest{}, squares{};
            for (int i = first, end = std::min(first + kStretchPairs, weight.pairs); i < end; i += kLanes) {
                const Floats low = normed.at(2 * i), high = normed.at(2 * i + kLanes);
                largest = larger(larger(size_of(low), size_of(high)), largest), squares += mul_add(low, low, high * high);
            }
            const float length = std::sqrt(sum_of(squares)), poison = 0 * length;
            stretches[first / kStretchPairs].unit = std::max({length * (1 / FixedMatrix::kInputsLength), max_of(largest) * (1 / kLargestInput), kLeastUnit}) + poison;
        }
        for (int first = 0; first < weight.pairs; first += kStretchPairs, ++stretches) {
            const float inverse = 1 / stretches->unit;
            const int end = std::min(first + kStretchPairs, weight.pairs);
            for (int i = first; i < end; i += kLanes) store(to + i, round_to_shorts(normed.at(2 * i) * inverse, normed.at(2 * i + kLanes) * inverse));
            if constexpr (kCrosses) stretches->excess = row_excess(to + first, end - first);
        }
    }

    void multiply_panel(const uint32_t* inputs, size_t stride, int panel, int begin, int end) const {
        Decoded decoded;
        const Lines lines{weight.lines(panel), weight.pairs, FixedMatrix::kLineBytes, kStretchPairs, kStretchPairs};
        for_each_tile<kRows>(begin, end, lines, [&]<int Height, int Vectors>(const Tile& tile) {
            const uint32_t* in = inputs + tile.row * stride;
            const int8_t* line = weight.lines(panel) + tile.first_line * FixedMatrix::kLineBytes;
            if (tile.end_line == weight.pairs) product.claim(tile, Height, Vectors, panel);
            if (end - begin <= kMostStreamedRows) {
                if constexpr (Vectors == kPanelVectors) stream<Height>(tile, in, stride, line);
            } else if constexpr (Height > 2) {
                if (tile.row == begin && tile.vector == 0) decode(line, tile.end_line - tile.first_line, decoded);
                if (kCrosses && tile.prefetch_step * kStepLines > kCacheLine) multiply<Height, Vectors, 2 * kCacheLine>(tile, in, stride, decoded);
                else multiply<Height, Vectors, 1>(tile, in, stride, decoded);
            }
            if (tile.end_line < weight.pairs) return;
            product.write(tile, Height, Vectors, panel, [&](int, int column, Floats sum) { return sum * load(weight.scales + column); });
        });
    }

    template <int Height>
    [[gnu::noinline]] void stream(const Tile& tile, const uint32_t* inputs, size_t stride, const int8_t* line) const {
        const char* ahead = tile.prefetch;
        const size_t step = tile.prefetch_step;
        for (int first = tile.first_line; first < tile.end_line; first += kStretchPairs) {
            Ints sums[Height][kPanelVectors] = {};
            const uint32_t *in = inputs + first, *end = inputs + std::min(first + kStretchPairs, tile.end_line);
            do {
                fetch<FixedMatrix::kLineBytes>(ahead);
                accumulate_shorts(sums, in, stride, [&](int v) { return FixedMatrix::decode(line, v); });
                line += FixedMatrix::kLineBytes, ahead += step;
            } while (++in < end);
            carry(sums, tile.carried, inputs, stride, first);
        }
    }

    [[gnu::noinline]] static void decode(const int8_t* line, int count, Decoded& __restrict to) {
        Ints excess[kPanelVectors] = {};
        for (int i = 0; i < count; i += 2, line += 2 * FixedMatrix::kLineBytes) {
            AVIARY_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
                const Shorts even = FixedMatrix::decode(line, v), odd = FixedMatrix::decode(line + FixedMatrix::kLineBytes, v);
                to.lines[i][v] = even, to.lines[i + 1][v] = odd;
                if constexpr (kCrosses) excess[v] = dot_shorts(even, odd, excess[v]);
            }
        }
        AVIARY_UNROLL for (int v = 0; v < kPanelVectors; ++v) to.excess[v] = (Pairs)excess[v];
    }

    template <int Height, int Vectors, int Fetched>
    [[gnu::noinline]] void multiply(const Tile& tile, const uint32_t* inputs, size_t stride, const Decoded& decoded) const {
        const char* ahead = tile.prefetch;
        const size_t step = tile.prefetch_step * kStepLines;
        const Shorts* line = decoded.lines[0] + tile.vector;
        const uint32_t *in = inputs + tile.first_line, *end = inputs + tile.end_line;
        Ints sums[Height][Vectors] = {};
        if constexpr (kCrosses) start_crossed(sums, [&](int r) { return stretch_of(inputs + r * stride, tile.first_line).excess; }, decoded.excess);
        do {
            fetch<Fetched>(ahead);
            if constexpr (kCrosses) accumulate_crossed(sums, in, stride, [&](int odd, int v) { return line[odd * kPanelVectors + v]; });
            else accumulate_shorts(sums, in, stride, [&](int v) { return line[v]; });
            line += kStepLines * kPanelVectors, ahead += step;
        } while ((in += kStepLines) < end);
        carry(sums, tile.carried, inputs, stride, tile.first_line);
    }

    template <int Height, int Vectors>
    AVIARY_INLINE void carry(const Ints (&sums)[Height][Vectors], Floats* carried, const uint32_t* inputs, size_t stride, int first) const {
        AVIARY_UNROLL for (int r = 0; r < Height; ++r) {
            const Floats unit = splat(stretch_of(inputs + r * stride, first).unit);
            AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) {
                Floats& total = carried[r * kPanelVectors + v];
                total = mul_add(__builtin_convertvector(sums[r][v], Floats), unit, first ? total : Floats{});
            }
        }
    }
};

}  // namespace aviary::AVIARY_ISA
