// The inner loops that multiply 16-bit integers, plainly or by Winograd's identity for inner products:
//
//     a x + b y = (a + y)(b + x) - a b - x y
//
// A crossed sum takes one multiplication for two. Its excess is known beforehand: a b belongs to the column, and
// x y to the row. AMD's cores have two pipes that multiply and two more that only add, so a tile is quickest with
// two thirds of its sums crossed. Sums wrap around, and the result is exactly the plain one.
#pragma once

#include "simd.h"

namespace aviary::AVIARY_ISA {

constexpr bool kCrosses = kLanes == 16;  // AVX2 needs an addition after each multiplication, and gains nothing.
constexpr int kCrossedRows = 5;          // Their sums and two lines fill the registers.

constexpr bool is_crossed(int row, int vector) { return (row + vector) % 3 != 2; }

// `count` is a multiple of kLanes.
AVIARY_INLINE uint32_t row_excess(const uint32_t* pairs, int count) {
    Ints products{};
    for (int i = 0; i < count; i += kLanes) products = dot_shorts(load<Shorts>(pairs + i), (Shorts)swap_lanes<1>(load(pairs + i)), products);
    uint32_t total = 0;
    for (int lane = 0; lane < kLanes; lane += 2) total += products[lane];
    return total;
}

template <int Height, int Vectors, class RowExcess>
AVIARY_INLINE void start_crossed(Ints (&sums)[Height][Vectors], const RowExcess& of_row, const Pairs* of_columns) {
    AVIARY_UNROLL for (int r = 0; r < Height; ++r) {
        const Pairs own = Pairs{} - of_row(r);
        AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = is_crossed(r, v) ? (Ints)(own - of_columns[v]) : Ints{};
    }
}

// Adds to each sum a row's next pair, times the pairs that `line(vector)` gives.
template <int Height, int Vectors, class Line>
AVIARY_INLINE void accumulate_shorts(Ints (&sums)[Height][Vectors], const uint32_t* pairs, size_t stride, const Line& line) {
    Shorts columns[Vectors];
    AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) columns[v] = line(v);
    AVIARY_UNROLL for (int r = 0; r < Height; ++r) {
        const auto pair = (Shorts)(pairs[r * stride] + Pairs{});
        AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = dot_shorts(columns[v], pair, sums[r][v]);
    }
}

// The same for a row's next two pairs, and `lines(0 or 1, vector)`. A value plus a column's must fit 16 bits.
template <int Height, int Vectors, class Lines>
AVIARY_INLINE void accumulate_crossed(Ints (&sums)[Height][Vectors], const uint32_t* pairs, size_t stride, const Lines& lines) {
    Shorts a[Vectors], b[Vectors];
    AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) a[v] = lines(0, v), b[v] = lines(1, v);
    AVIARY_UNROLL for (int r = 0; r < Height; ++r) {
        const auto x = (Shorts)(pairs[r * stride] + Pairs{}), y = (Shorts)(pairs[r * stride + 1] + Pairs{});
        AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) {
            if (is_crossed(r, v)) sums[r][v] = dot_shorts(add_now(a[v], y), add_now(b[v], x), sums[r][v]);
            else sums[r][v] = dot_shorts(b[v], y, dot_shorts(a[v], x, sums[r][v]));
        }
    }
}

}  // namespace aviary::AVIARY_ISA
