// What a matrix product does before and after it multiplies, whatever its weights are made of.
#pragma once

#include "rowwise.h"

namespace aviary::AVIARY_ISA {

constexpr int kPanelVectors = 4;
constexpr int kPanelColumns = kPanelVectors * kLanes;
constexpr int kTileRows = 6;
constexpr int kGroupPairs = 16;  // Inputs are padded to whole groups.
constexpr int kStreamAheadBytes = 1024;
constexpr int kRunPairs = 16384 / (4 * kPanelColumns);  // So many bfloat16 pairs of a panel stay in the first cache.
constexpr int kBandBytes = 1 << 18, kLeastBandTiles = 8, kMostBandTiles = 24;

enum class Finish { store, add, gate };

// One pass over some rows, some of a panel's vectors and some of its input pairs.
struct Tile {
    int row, vector, first_pair, end_pair;
    Floats* carried;       // The sums between one run of pairs and the next, and at the end, [row][panel vector].
    const char* prefetch;  // The weights to fetch meanwhile: `prefetch_step` more bytes for each pair.
    int prefetch_step;

    template <class Sum, int Height, int Vectors>
    AVIARY_INLINE void resume(Sum (&sums)[Height][Vectors]) const {
        AVIARY_UNROLL for (int r = 0; r < Height; ++r) {
            AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = first_pair ? (Sum)carried[r * kPanelVectors + v] : Sum{};
        }
    }

    template <class Sum, int Height, int Vectors>
    AVIARY_INLINE void carry(const Sum (&sums)[Height][Vectors]) const {
        AVIARY_UNROLL for (int r = 0; r < Height; ++r) {
            AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) carried[r * kPanelVectors + v] = (Floats)sums[r][v];
        }
    }
};

// In a gated matrix, gate and up vectors alternate.
struct Product {
    Rows x;
    const float* bias;  // In the order of the packed columns, or null.
    Norm norm;
    Rows extra;  // Added like a bias, but a row's own and with its gates first. Its data may be null.
    Activation activation;
    Finish finish;
    Rows out;

    // Writes the sums that a tile has carried, as `value(row, column, sum)` gives them. It is kept out of the
    // functions that multiply: its calls would make the compiler keep one of their sums in memory.
    template <class Value>
    [[gnu::noinline]] void write(const Tile& tile, int height, int vectors, int panel, const Value& value) const {
        for (int r = 0; r < height; ++r) {
            for (int v = 0; v < vectors; v += 2) {
                const int row = tile.row + r, column = panel * kPanelColumns + (tile.vector + v) * kLanes;
                const Floats* sums = tile.carried + r * kPanelVectors + v;
                write(row, column, value(row, column, sums[0]), value(row, column + kLanes, sums[1]));
            }
        }
    }

    AVIARY_INLINE void write(int row, int column, Floats left, Floats right) const {
        float* to = out[row];
        if (bias) {
            left += load(bias + column);
            right += load(bias + column + kLanes);
        }
        if (extra.data) {
            left += load(extra[row] + (finish == Finish::gate ? column / 2 : column));
            right += load(extra[row] + (finish == Finish::gate ? out.width + column / 2 : column + kLanes));
        }
        if (activation != Activation::none) {
            left = activate(activation, left);
            if (finish == Finish::gate) return store(to + column / 2, left * right);
            right = activate(activation, right);
        }
        if (finish == Finish::add) {
            left += load(to + column);
            right += load(to + column + kLanes);
        }
        store(to + column, left);
        store(to + column + kLanes, right);
    }
};

// Calls `body(panel, first row, end row)`. Many rows go in bands, so that a band's inputs stay in the
// cache and pieces stay short.
template <class Body>
void for_each_panel(const Step& step, int panels, int row_bytes, const Body& body) {
    const int band_tiles = std::clamp(kBandBytes / (kTileRows * row_bytes), kLeastBandTiles, kMostBandTiles);
    const int tiles = divide_up(step.rows, kTileRows), bands = divide_up(tiles, band_tiles);
    step.pool.run(bands * panels, [&](int piece) {
        const int band = piece / panels, first = tiles * band / bands, last = tiles * (band + 1) / bands;
        body(piece % panels, step.rows * first / tiles, step.rows * last / tiles);
    });
}

// With 16 registers, more than two rows take a panel in two halves.
constexpr int tile_vectors(int height) { return kLanes == 16 || height <= 2 ? kPanelVectors : kPanelVectors / 2; }

// Calls `body<height, vectors>(tile)` for each tile of a panel's rows.
template <class Body>
AVIARY_INLINE void for_each_tile(int begin, int end, const void* panel, int pairs, int pair_bytes, const Body& body) {
    const int tiles = divide_up(end - begin, kTileRows), passes = tiles * kPanelVectors / tile_vectors(end - begin);
    // One pass streams from memory. Several share a short run of pairs, and fetch the next behind their arithmetic.
    const int run = passes == 1 ? pairs : round_up(divide_up(pairs, divide_up(pairs, kRunPairs)), kGroupPairs);
    Floats carried[kMostBandTiles * kTileRows][kPanelVectors];
    for (int first = 0; first < pairs; first += run) {
        Tile tile{.first_pair = first, .end_pair = std::min(first + run, pairs), .prefetch_step = divide_up(pair_bytes, passes)};
        tile.prefetch = static_cast<const char*>(panel) + (passes == 1 ? kStreamAheadBytes : (first + run) * pair_bytes);
        for (int index = 0; index < tiles; ++index) {
            tile.row = begin + (end - begin) * index / tiles;
            with_constant<kTileRows>(begin + (end - begin) * (index + 1) / tiles - tile.row, [&]<int Height>() {
                for (tile.vector = 0; tile.vector < kPanelVectors; tile.vector += tile_vectors(Height)) {
                    tile.carried = &carried[tile.row - begin][tile.vector];
                    body.template operator()<Height, tile_vectors(Height)>(tile);
                    tile.prefetch += tile.prefetch_step * (tile.end_pair - first);
                }
            });
        }
    }
}

// Reads embeddings out of a packed matrix, so that tied weights are kept once.
template <class Matrix>
struct Embed {
    Matrix table;
    int first_token, num_tokens;  // This rank's share of the vocabulary. Other tokens give zeros.
    float scale;
    const float* positions;  // A row to add for each position, or null.
    Rows out;

    void operator()(Step& step) const {
        step.for_each_row([&](int row) {
            const int column = step.batch.tokens[row] - first_token;
            std::fill_n(out[row], out.stride, 0.f);
            if (positions) std::copy_n(positions + size_t(step.batch.positions[row]) * out.width, out.width, out[row]);
            if (column < 0 || column >= num_tokens) return;
            for (int i = 0; i < out.width; ++i) out[row][i] += table.at(column, i) * scale;
        });
    }
};

}  // namespace aviary::AVIARY_ISA
