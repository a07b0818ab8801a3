// What a matrix product does before and after it multiplies, whatever its weights are made of.
#pragma once

#include "formats.h"
#include "rowwise.h"

namespace aviary::AVIARY_ISA {

// A matrix is cut into panels of columns. A panel is a list of lines, each with a few inputs of every column.
constexpr int kPanelVectors = kTileVectors;
constexpr int kPanelColumns = kPanelVectors * kLanes;
constexpr int kGroupInputs = 32;  // Inputs are padded to whole groups.
constexpr int kStreamAheadBytes = 4096;
// A run of so many lines stays in the first cache. Many rows do better with longer runs from the second.
constexpr int kShortRun = 16384 / (4 * kPanelColumns), kLongRun = kLanes == 16 ? 4 * kShortRun : kShortRun;
constexpr int kBandBytes = kLanes == 16 ? 1 << 20 : 1 << 18, kLeastBandTiles = 8, kMostBandTiles = kLanes == 16 ? 48 : 24;

enum class Finish { store, add, gate };

// One pass over some rows, some of a panel's vectors and a run of its lines.
struct Tile {
    int row, vector, first_line, end_line;
    Floats* carried;       // The sums between one run and the next, and at the end, [row][panel vector].
    const char* prefetch;  // The weights to fetch meanwhile: `prefetch_step` more bytes for each line.
    int prefetch_step;

    template <class Sum, int Height, int Vectors>
    AVIARY_INLINE void resume(Sum (&sums)[Height][Vectors]) const {
        AVIARY_UNROLL for (int r = 0; r < Height; ++r) {
            AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = first_line ? (Sum)carried[r * kPanelVectors + v] : Sum{};
        }
    }

    template <class Sum, int Height, int Vectors>
    AVIARY_INLINE void carry(const Sum (&sums)[Height][Vectors]) const {
        Floats* to = carried;
        AVIARY_UNROLL for (int r = 0; r < Height; ++r) {
            AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) to[r * kPanelVectors + v] = (Floats)sums[r][v];
        }
    }
};

template <int Bytes>
AVIARY_INLINE void fetch(const char* from) {
    AVIARY_UNROLL for (int done = 0; done < Bytes; done += kCacheLine) __builtin_prefetch(from + done, 0, 2);
}

// In a gated matrix, gate and up vectors alternate.
struct Product {
    Rows x;
    const float* bias;  // In the order of the packed columns, or null.
    Norm norm;
    Rows extra;  // Added like a bias, but a row's own and with its gates first. Its data may be null.
    Activation activation;
    Finish finish;
    Rows out;

    // Fetches the lines that a tile will write, while it multiplies. Another core may have them.
    AVIARY_INLINE void claim(const Tile& tile, int height, int vectors, int panel) const {
        const int gated = finish == Finish::gate, column = (panel * kPanelColumns + tile.vector * kLanes) >> gated;
        for (int r = 0; r < height; ++r) {
            for (int i = 0; i < vectors * kLanes >> gated; i += kCacheLine / sizeof(float)) __builtin_prefetch(out[tile.row + r] + column + i, 1);
        }
    }

    // Writes the sums that a tile has carried, as `value(row, column, sum)` gives them. It is kept out of the
    // functions that multiply: its calls would make the compiler keep one of their sums in memory.
    template <class Value>
    [[gnu::noinline]] void write(const Tile& tile, int height, int vectors, int panel, const Value& value) const {
        const Product own = *this;  // The stores could be to `*this`, for all that the compiler knows.
        for (int r = 0; r < height; ++r) {
            for (int v = 0; v < vectors; v += 2) {
                const int row = tile.row + r, column = panel * kPanelColumns + (tile.vector + v) * kLanes;
                const Floats* sums = tile.carried + r * kPanelVectors + v;
                own.write(row, column, value(row, column, sums[0]), value(row, column + kLanes, sums[1]));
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
        if (activation.kind != Activation::none) {
            left = activate(activation, left);
            if (activation.kind == Activation::swiglu) right = larger(smaller(right, splat(activation.limit)), splat(-activation.limit)) + 1.f;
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
// cache, and so that a narrow matrix has pieces enough for every thread.
template <class Body>
void for_each_panel(const Step& step, int panels, int row_bytes, const Body& body) {
    const int band_tiles = std::clamp(kBandBytes / (kTileRows * row_bytes), 2 * kLeastBandTiles, kMostBandTiles);
    const int tiles = divide_up(step.rows, kTileRows), for_threads = divide_up(12 * step.pool.threads(), panels);
    const int bands = std::max(divide_up(tiles, band_tiles), std::min(for_threads, tiles / kLeastBandTiles));
    step.pool.run(bands * panels, [&](int piece) {
        const int band = piece / panels, first = tiles * band / bands, last = tiles * (band + 1) / bands;
        body(piece % panels, step.rows * first / tiles, step.rows * last / tiles);
    });
}

struct Lines {
    const void* data;
    int count, bytes;  // Of each.
    int grain;         // A run is a multiple of so many.
    int longest = kLongRun;
};

// For rows of so many 32-bit words. An odd number of lines keeps them out of one cache set.
constexpr size_t row_stride(int words) { return (divide_up(words, kCacheLine / 4) | 1) * (kCacheLine / 4); }

constexpr int count_passes(int rows, int tile_rows = kTileRows) { return divide_up(rows, tile_rows) * kPanelVectors / tile_vectors(rows); }

// Calls `body<height, vectors>(tile)` for each tile of a panel's rows. Those of one run come together.
template <int TileRows = kTileRows, class Body>
AVIARY_INLINE void for_each_tile(int begin, int end, Lines lines, const Body& body) {
    const int tiles = divide_up(end - begin, TileRows), passes = count_passes(end - begin, TileRows);
    // One pass streams from memory. Several share a run, and fetch the next behind their arithmetic.
    const int longest = passes == 1 ? lines.count : tiles < kLeastBandTiles ? kShortRun : lines.longest;
    const int run = round_up(divide_up(lines.count, divide_up(lines.count, longest)), lines.grain);
    Floats carried[kMostBandTiles * kTileRows][kPanelVectors];
    for (int first = 0; first < lines.count; first += run) {
        Tile tile{.first_line = first, .end_line = std::min(first + run, lines.count)};
        const int length = tile.end_line - first;
        tile.prefetch = static_cast<const char*>(lines.data) + (passes == 1 ? kStreamAheadBytes : tile.end_line * lines.bytes);
        tile.prefetch_step = passes == 1 ? lines.bytes : divide_up(lines.bytes * run, passes * length);
        for (int index = 0; index < tiles; ++index) {
            tile.row = begin + (end - begin) * index / tiles;
            with_constant<TileRows>(begin + (end - begin) * (index + 1) / tiles - tile.row, [&]<int Height>() {
                for (tile.vector = 0; tile.vector < kPanelVectors; tile.vector += tile_vectors(Height)) {
                    tile.carried = &carried[tile.row - begin][tile.vector];
                    body.template operator()<Height, tile_vectors(Height)>(tile);
                    tile.prefetch += tile.prefetch_step * length;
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
            float* to = out[row];
            if (column >= 0 && column < num_tokens) table.read_column(column, to);
            else std::fill_n(to, out.width, 0.f);
            std::fill(to + out.width, to + out.stride, 0.f);
            const float* place = positions ? positions + size_t(step.batch.positions[row]) * out.width : nullptr;
            for (int i = 0; i < out.width; ++i) to[i] = to[i] * scale + (place ? place[i] : 0);
        });
    }
};

}  // namespace aviary::AVIARY_ISA
