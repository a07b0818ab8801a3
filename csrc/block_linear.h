// Products with matrices that a checkpoint brings quantized. aviary/kernels/blocks.py defines them.
//
// The codes are multiplied as they are, a group at a time, and each group's sum is then scaled. A row's
// groups are added first to last, so it never depends on its neighbours.
#pragma once

#include "product.h"

namespace aviary::AVIARY_ISA {

// Each kind of code is read from quads: four input pairs of every column of a panel.
constexpr int kQuadPairs = 4;

// A vector for each pair, whose four nibbles a value belong to the panel's four vectors. Higher bits follow.
template <int Bits>
struct NarrowCodes {
    static constexpr int kQuadBytes = Bits * kPanelColumns;
    static constexpr bool kFloating = false;

    AVIARY_INLINE static Shorts vector(const char* quad, int pair, int index) {
        const Words low = load<Words>(quad + pair * sizeof(Words)) >> 4 * index & 15;
        if constexpr (Bits == 4) return (Shorts)low;
        const int bit = (pair * kPanelVectors + index) * (Bits - 4);
        const Words high = load<Words>(quad + (kQuadPairs + bit / 16) * sizeof(Words));
        return (Shorts)(low | ((bit % 16 < 4 ? high << (4 - bit % 16) : high >> (bit % 16 - 4)) & uint16_t((1 << Bits) - 16)));
    }
};

// The codes count up through the values. Those are doubled, and 12 is added.
struct Fp4Codes : NarrowCodes<4> {
    AVIARY_INLINE static Shorts vector(const char* quad, int pair, int index) {
        const Shorts codes = NarrowCodes::vector(quad, pair, index);
#if defined(AVIARY_AVX512) || defined(AVIARY_AVX2)
        const __m128i values = _mm_setr_epi8(0, 4, 6, 8, 9, 10, 11, 12, 13, 14, 15, 16, 18, 20, 24, 0);
#if defined(AVIARY_AVX512)
        return (Shorts)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, values), (__m512i)codes);
#else
        return (Shorts)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(values), (__m256i)codes);
#endif
#else
        const Shorts centred = codes - 7;
        const auto beyond = [&](int16_t limit) { return ((centred > limit) & (centred - limit)) + ((centred < int16_t(-limit)) & (centred + limit)); };
        return centred + beyond(4) + 2 * beyond(6) + 12;
#endif
    }
};

// Laid out [pair][column][2].
struct ByteCodes {
    static constexpr int kQuadBytes = 8 * kPanelColumns;
    static constexpr bool kFloating = false;

    AVIARY_INLINE static Shorts vector(const char* quad, int pair, int index) { return widen_bytes(quad + (pair * kPanelVectors + index) * 2 * kLanes); }
};

// They give bfloat16s. The least exponent is an ordinary one here, but for zero.
struct Fp8Codes : ByteCodes {
    static constexpr bool kFloating = true;

    AVIARY_INLINE static Shorts vector(const char* quad, int pair, int index) {
        const Words bits = (Words)ByteCodes::vector(quad, pair, index) << 4 & 0x87f0;
        return (Shorts)(bits + (120 << 7)) & (bits != 0);
    }
};

// A run that has been decoded once, for several passes.
template <bool Floating>
struct DecodedCodes {
    static constexpr int kQuadBytes = kQuadPairs * kPanelVectors * sizeof(Shorts);
    static constexpr bool kFloating = Floating;

    AVIARY_INLINE static Shorts vector(const char* quad, int pair, int index) { return load<Shorts>(quad + (pair * kPanelVectors + index) * sizeof(Shorts)); }
};

// Laid out [panel][group]. A group has a step for each column, perhaps an offset for each, and its quads.
struct BlockMatrix {
    enum class Kind { integer, fp4, fp8 };

    const char* data;
    const float* scales;
    int panels, pairs, bits;
    Kind kind;
    int group_pairs;
    bool has_offsets;

    int header_bytes() const { return kPanelColumns * (kind == Kind::fp4 ? 1 : has_offsets ? 4 : 2); }
    int group_bytes() const { return header_bytes() + group_pairs / kQuadPairs * bits * kPanelColumns; }
    const char* group(int panel, int pair) const { return data + (size_t(panel) * pairs + pair) / group_pairs * group_bytes(); }
    int centre() const { return kind == Kind::fp4 ? 12 : bits == 8 ? 0 : 1 << (bits - 1); }  // The code for zero.

    // Of the steps' four vectors, and then the offsets'.
    AVIARY_INLINE Floats header(const char* group, int index) const {
        const Ints bits = kind == Kind::fp4 ? __builtin_convertvector(load<QuarterBytes>(group + index * kLanes), Ints) << 7 & 0x7f80
                                            : widen_shorts(group + index * 2 * kLanes);
        return (Floats)(((Pairs)bits << 13 & 0x8fffe000u) + (96 << 23));
    }

    template <class Body>
    AVIARY_INLINE void with_codes(const Body& body) const {
        if (kind == Kind::fp8) body(Fp8Codes{});
        else if (kind == Kind::fp4) body(Fp4Codes{});
        else if (bits == 4) body(NarrowCodes<4>{});
        else if (bits == 5) body(NarrowCodes<5>{});
        else if (bits == 6) body(NarrowCodes<6>{});
        else body(ByteCodes{});
    }

    void read_column(int column, float* to) const {
        const int index = column % kPanelColumns / kLanes, lane = column % kLanes;
        with_codes([&]<class Codes>(Codes) {
            for (int input = 0; input < 2 * pairs; ++input) {
                const char* own = group(column / kPanelColumns, input / 2);
                const int pair = input / 2 % group_pairs;
                const int16_t code = Codes::vector(own + header_bytes() + pair / kQuadPairs * Codes::kQuadBytes, pair % kQuadPairs, index)[2 * lane + input % 2];
                const float offset = has_offsets ? header(own, kPanelVectors + index)[lane] : 0;
                to[input] = ((Codes::kFloating ? from_bfloat16(code) : code - centre()) * header(own, index)[lane] + offset) * scales[column];
            }
        });
    }
};

struct BlockLinear {
    Product product;
    BlockMatrix weight;

    void operator()(Step& step) const {
        if (step.rows == 0) return;
        const size_t stride = round_up(input_bytes() + weight.pairs / weight.group_pairs * sizeof(Group), 2 * kCacheLine) + kCacheLine;
        char* inputs = step.scratch.get<char>(step.rows * stride);
        step.for_each_row([&](int row) { prepare(product.x[row], inputs + row * stride); });
        for_each_panel(step, weight.panels, stride, [&](int panel, int begin, int end) { multiply_panel(inputs, stride, panel, begin, end); });
    }

private:
    // Beside integer codes, each group of inputs is rounded to 16 bits. These follow a row's inputs.
    struct Group {
        float unit;
        int32_t total;
    };

    bool is_floating() const { return weight.kind == BlockMatrix::Kind::fp8; }
    int input_bytes() const { return 2 * weight.pairs * (is_floating() ? sizeof(Operand) : sizeof(int16_t)); }

    void prepare(const float* row, char* to) const {
        const auto normed = product.norm.of(row, product.x.width);
        if (is_floating()) {
            for (int i = 0; i < 2 * weight.pairs; i += kLanes) store_operands(reinterpret_cast<Operand*>(to) + i, normed.at(i));
            return;
        }
        Group* group = reinterpret_cast<Group*>(to + input_bytes());
        for (int first = 0, size = 2 * weight.group_pairs; first < 2 * weight.pairs; first += size) {
            Floats largest{}, total{};
            for (int i = first; i < first + size; i += kLanes) largest = larger(larger(normed.at(i), -normed.at(i)), largest);
            const float unit = std::max(max_of(largest) / 32767, 1e-30f);
            for (int i = first; i < first + size; i += kLanes) {
                const Floats rounded = normed.at(i) * (1 / unit) + kRounder - kRounder;
                store(to + 2 * i, round_to_shorts(rounded));
                total += rounded;
            }
            *group++ = {unit, int32_t(sum_of(total))};
        }
    }

    void multiply_panel(const char* inputs, size_t stride, int panel, int begin, int end) const {
        Shorts decoded[kLongRun * kPanelVectors];
        const Lines lines{weight.group(panel, 0), weight.pairs, divide_up(weight.group_bytes(), weight.group_pairs), weight.group_pairs};
        const bool streams = end - begin <= 2;
        // One pass would take the whole panel as its run, which `decoded` does not hold.
        for_each_tile(begin, end, lines, [&]<int Height, int Vectors>(const Tile& whole) {
            const char* in = inputs + whole.row * stride;
            for (Tile tile = whole; tile.first_line < whole.end_line; tile.first_line = tile.end_line) {
                tile.end_line = streams ? whole.end_line : std::min(tile.first_line + kLongRun, whole.end_line);
                const char* group = weight.group(panel, tile.first_line);
                if constexpr (Height <= 2) {
                    if (streams) weight.with_codes([&]<class Codes>(Codes) { multiply<Height, Vectors, Codes>(tile, in, stride, group, nullptr); });
                }
                if (streams) break;
                if (tile.row == begin && tile.vector == 0) weight.with_codes([&]<class Codes>(Codes) { decode<Codes>(group, tile.end_line - tile.first_line, decoded); });
                if (is_floating()) multiply<Height, Vectors, DecodedCodes<true>>(tile, in, stride, group, decoded + tile.vector);
                else multiply<Height, Vectors, DecodedCodes<false>>(tile, in, stride, group, decoded + tile.vector);
                tile.prefetch += tile.prefetch_step * kLongRun;
            }
            if (whole.end_line < weight.pairs) return;
            product.write(whole, Height, Vectors, panel, [&](int, int column, Floats sum) { return sum * load(weight.scales + column); });
        });
    }

    template <class Codes>
    [[gnu::noinline]] void decode(const char* at, int pairs, Shorts* to) const {
        for (int pair = 0; pair < pairs; pair += kQuadPairs, at += Codes::kQuadBytes) {
            if (pair % weight.group_pairs == 0) at += weight.header_bytes();
            AVIARY_UNROLL for (int i = 0; i < kQuadPairs * kPanelVectors; ++i) *to++ = Codes::vector(at, i / kPanelVectors, i % kPanelVectors);
        }
    }

    template <int Height, int Vectors, class Codes>
    [[gnu::noinline]] void multiply(const Tile& tile, const char* inputs, size_t stride, const char* group, const Shorts* decoded) const {
        using Sum = std::conditional_t<Codes::kFloating, Floats, Ints>;
        constexpr int kPairBytes = 2 * (Codes::kFloating ? sizeof(Operand) : sizeof(int16_t));
        const BlockMatrix matrix = weight;
        const char *in = inputs + tile.first_line * kPairBytes, *ahead = tile.prefetch, *quad = reinterpret_cast<const char*>(decoded);
        const char* notes = inputs + input_bytes() + tile.first_line / matrix.group_pairs * sizeof(Group);
        const int centre = matrix.centre(), header_bytes = matrix.header_bytes(), group_bytes = matrix.group_bytes();
        for (int first = tile.first_line; first < tile.end_line; first += matrix.group_pairs, group += group_bytes, notes += sizeof(Group)) {
            Sum sums[Height][Vectors] = {};
            if (!decoded) quad = group + header_bytes;
            for (int done = 0; done < matrix.group_pairs; done += kQuadPairs, quad += Codes::kQuadBytes) {
                AVIARY_UNROLL for (int pair = 0; pair < kQuadPairs; ++pair, in += kPairBytes, ahead += tile.prefetch_step) {
                    fetch<2 * kLanes * Vectors>(ahead);
                    Shorts column[Vectors];
                    AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) column[v] = Codes::vector(quad, pair, v);
                    if constexpr (Codes::kFloating) {
                        const auto* words = reinterpret_cast<const uint32_t*>(decoded ? quad + pair * kPanelVectors * sizeof(Shorts) : reinterpret_cast<const char*>(column));
                        accumulate<Bfloat16Pairs>(sums, reinterpret_cast<const Operand*>(in), stride / sizeof(Operand), [&](int v) { return words + v * kLanes; });
                        if (!decoded) asm volatile("" : : "m"(column));
                    } else {
                        AVIARY_UNROLL for (int r = 0; r < Height; ++r) {
                            const auto values = (Shorts)(load<uint32_t>(in + r * stride) + Pairs{});
                            AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = dot_shorts(column[v], values, sums[r][v]);
                        }
                    }
                }
            }
            AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) {
                const Floats step = matrix.header(group, tile.vector + v);
                const Floats offset = matrix.has_offsets ? matrix.header(group, kPanelVectors + tile.vector + v) : Floats{};
                AVIARY_UNROLL for (int r = 0; r < Height; ++r) {
                    Floats& carried = tile.carried[r * kPanelVectors + v];
                    const Floats before = first ? carried : Floats{};
                    if constexpr (Codes::kFloating) {
                        carried = mul_add(sums[r][v], step, before);
                    } else {
                        const auto [unit, total] = load<Group>(notes + r * stride);
                        const Floats sum = __builtin_convertvector(sums[r][v] - centre * total, Floats);
                        carried = mul_add(mul_add(sum, step, offset * float(total)), splat(unit), before);
                    }
                }
            }
        }
    }
};

}  // namespace aviary::AVIARY_ISA
