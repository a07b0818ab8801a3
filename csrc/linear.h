// Products with bfloat16 matrices.
//
// Every output is one chain of multiply-adds over its inputs, first to last. Tile shapes and
// threads decide only which chains run together, so a row never depends on its neighbours.
#pragma once

#include "product.h"

namespace aviary::AVIARY_ISA {

// Laid out [panel][input pair][column].
struct PlainMatrix {
    static constexpr int kLineBytes = 4 * kPanelColumns;

    const uint32_t* data;
    int panels, pairs;

    const uint32_t* lines(int panel) const { return data + size_t(panel) * pairs * kPanelColumns; }

    void read_column(int column, float* to) const {
        const uint32_t* words = lines(column / kPanelColumns) + column % kPanelColumns;
        for (int i = 0; i < 2 * pairs; ++i) to[i] = from_bfloat16(words[i / 2 * kPanelColumns] >> i % 2 * 16);
    }
};

struct Linear {
    Product product;
    PlainMatrix weight;

    void operator()(Step& step) const {
        if (step.rows == 0) return;
        const Operand* inputs = reinterpret_cast<const Operand*>(product.x.data);
        size_t stride = product.x.stride;
        if (product.norm.scales || kHasDots) {
            stride = 2 * weight.pairs + kCacheLine / sizeof(Operand);  // Keeps rows out of one cache set.
            Operand* prepared = step.scratch.get<Operand>(step.rows * stride);
            step.for_each_row([&](int row) {
                const auto normed = product.norm.of(product.x[row], product.x.width);
                Operand* to = prepared + row * stride;
                for (int i = 0, width = 2 * weight.pairs; i < width; i += kLanes) store_operands(to + i, normed.at(i));
            });
            inputs = prepared;
        }
        for_each_panel(step, weight.panels, stride * sizeof(Operand), [&](int panel, int begin, int end) { multiply_panel(inputs, stride, panel, begin, end); });
    }

private:
    void multiply_panel(const Operand* inputs, size_t stride, int panel, int begin, int end) const {
        for_each_tile(begin, end, {weight.lines(panel), weight.pairs, PlainMatrix::kLineBytes, 1}, [&]<int Height, int Vectors>(const Tile& tile) {
            if (tile.end_line == weight.pairs) product.claim(tile, Height, Vectors, panel);
            multiply<Height, Vectors>(tile, inputs + tile.row * stride + 2 * tile.first_line, stride, weight.lines(panel) + tile.first_line * kPanelColumns);
            if (tile.end_line == weight.pairs) product.write(tile, Height, Vectors, panel, [](int, int, Floats sum) { return sum; });
        });
    }

    template <int Height, int Vectors>
    [[gnu::noinline]] static void multiply(const Tile& tile, const Operand* in, size_t stride, const uint32_t* weights) {
        Floats sums[Height][Vectors];
        tile.resume(sums);
        weights += tile.vector * kLanes;
        const Operand* end = in + 2 * (tile.end_line - tile.first_line);
        const char* ahead = tile.prefetch;
        const size_t step = tile.prefetch_step;
        const auto loop = [&]<int Fetched>() {
            for (; in < end; in += 2, weights += kPanelColumns, ahead += step) {
                fetch<Fetched>(ahead);
                accumulate<Bfloat16Pairs>(sums, in, stride, [&](int v) { return weights + v * kLanes; });
            }
        };
        step > kCacheLine ? loop.template operator()<PlainMatrix::kLineBytes * Vectors / kPanelVectors>() : loop.template operator()<1>();
        tile.carry(sums);
    }
};

}  // namespace aviary::AVIARY_ISA
