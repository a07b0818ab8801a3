// Products with matrices that are quantized in groups. aviary/kernels/block_layout.py lays them out.
//
// The codes are multiplied as they are, a group at a time, and each group's sum is then scaled. A row's
// groups are added first to last, so it never depends on its neighbours.
#pragma once

#include <limits>

#include "product.h"

namespace aviary::AVIARY_ISA {

// Integer codes meet inputs of 8 bits where bytes can be multiplied directly, and of 16 bits elsewhere.
using Integer = std::conditional_t<kHasDots, int8_t, int16_t>;
using Integers = std::conditional_t<kHasDots, Bytes, Shorts>;

// Each kind of code is read from chunks of four lines. A line has a few inputs of each column, in four vectors.
constexpr int kChunkLines = 4, kChunkVectors = kChunkLines * kPanelVectors;

// The low four bits of a chunk's codes come first, and then any higher ones. Neighbouring vectors share an integer.
template <int Bits>
struct NarrowCodes {
    static constexpr int kIntegerBits = 8 * sizeof(Integer), kChunkBytes = kChunkVectors * sizeof(Integers) * Bits / kIntegerBits;
    static constexpr bool kFloating = false;

    // Returns the bits of one vector, moved up to the bit `To`.
    template <int Width, int To>
    AVIARY_INLINE static Pairs field(const char* plane, int index) {
        const Pairs words = load<Pairs>(plane + index * Width / kIntegerBits * sizeof(Pairs));
        const int from = index * Width % kIntegerBits;
        return (from < To ? words << (To - from) : words >> (from - To)) & (Pairs)(Integers{} + Integer(((1 << Width) - 1) << To));
    }

    AVIARY_INLINE static Integers vector(const char* chunk, int index) {
        if constexpr (Bits == 4) return (Integers)field<4, 0>(chunk, index);
        else return (Integers)(field<4, 0>(chunk, index) | field<Bits - 4, 4>(chunk + NarrowCodes<4>::kChunkBytes, index));
    }
};

// The codes count up through the values. Those are doubled, and 12 is added.
struct Fp4Codes : NarrowCodes<4> {
    AVIARY_INLINE static Integers vector(const char* chunk, int index) {
        static constexpr int8_t kValues[16] = {0, 4, 6, 8, 9, 10, 11, 12, 13, 14, 15, 16, 18, 20, 24};
        const Integers codes = NarrowCodes::vector(chunk, index), centred = codes - 7;
        if constexpr (kLanes > 4) return (Integers)look_up(kValues, (Bytes)codes);
        const auto beyond = [&](Integer limit) { return ((centred > limit) & (centred - limit)) + ((centred < Integer(-limit)) & (centred + limit)); };
        return centred + beyond(4) + 2 * beyond(6) + 12;
    }
};

struct ByteCodes : NarrowCodes<8> {
    AVIARY_INLINE static Integers vector(const char* chunk, int index) {
        return kHasDots ? load<Integers>(chunk + index * sizeof(Bytes)) : (Integers)widen_bytes(chunk + index * 2 * kLanes);
    }
};

// They give pairs of bfloat16s. The least exponent is an ordinary one here, but for zero.
struct Fp8Codes {
    static constexpr int kChunkBytes = kChunkVectors * 2 * kLanes;
    static constexpr bool kFloating = true;

    AVIARY_INLINE static Integers vector(const char* chunk, int index) {
        const Words bits = (Words)widen_bytes(chunk + index * 2 * kLanes) << 4 & 0x87f0;
        return (Integers)((Shorts)(bits + (120 << 7)) & (bits != 0));
    }
};

// Laid out [panel][block]. A block has a 16-bit float for each column's step, perhaps one for its offset, and its
// groups. A group may have a byte for each of those floats, which multiplies it. Then come its chunks.
// The bytes are signed, but for steps that have offsets. FP4's are small floats.
struct BlockMatrix {
    enum class Kind { integer, fp4, fp8 };

    const char* data;
    const float* scales;
    int panels, inputs, bits;
    size_t panel_bytes;
    Kind kind;
    int group_inputs, block_groups, centre;  // The centre is what the code for zero decodes to.
    bool has_offsets, has_factors;

    int line_inputs() const { return kind == Kind::fp8 ? 2 : 4 / sizeof(Integer); }

    template <class Body>
    AVIARY_INLINE void with_codes(const Body& body) const {
        if (kind == Kind::fp8) body(Fp8Codes{});
        else if (kind == Kind::fp4) body(Fp4Codes{});
        else if (bits == 4) body(NarrowCodes<4>{});
        else if (bits == 5) body(NarrowCodes<5>{});
        else if (bits == 6) body(NarrowCodes<6>{});
        else body(ByteCodes{});
    }

    // Walks along a panel. A group's header is four vectors of steps, and then any of offsets.
    struct Reader {
        const BlockMatrix& matrix;
        const char *at, *factors = nullptr;
        int groups_left = 0;
        Floats units[2 * kPanelVectors] = {};

        AVIARY_INLINE static Floats to_float(Ints bits) { return (Floats)(((Pairs)bits << 13 & 0x8fffe000u) + (96 << 23)); }

        AVIARY_INLINE void begin_group() {
            const int vectors = kPanelVectors << matrix.has_offsets;
            if (!groups_left--) {
                groups_left = matrix.block_groups - 1;
                for (int v = 0; v < vectors; ++v, at += 2 * kLanes) units[v] = to_float(widen_shorts(at));
            }
            factors = std::exchange(at, at + matrix.has_factors * vectors * kLanes);
        }

        AVIARY_INLINE Floats header(int index) const {
            if (!matrix.has_factors) return units[index];
            const Ints bytes = widen_quarter(factors + index * kLanes) & (matrix.has_offsets && index < kPanelVectors ? 255 : -1);
            return units[index] * (matrix.kind == Kind::fp4 ? to_float(bytes << 7 & 0x7f80) : __builtin_convertvector(bytes, Floats));
        }
    };

    Reader reader(int panel) const { return {*this, data + panel * panel_bytes}; }

    void read_column(int column, float* to) const {
        const int index = column % kPanelColumns / kLanes, lane = column % kLanes, count = line_inputs();
        Reader own = reader(column / kPanelColumns);
        with_codes([&]<class Codes>(Codes) {
            for (int input = 0; input < inputs; own.at += Codes::kChunkBytes) {
                if (input % group_inputs == 0) own.begin_group();
                const float step = own.header(index)[lane], offset = has_offsets ? own.header(kPanelVectors + index)[lane] : 0;
                for (int i = 0; i < kChunkLines * count; ++i) {
                    const Integers codes = Codes::vector(own.at, i / count * kPanelVectors + index);
                    const int place = lane * count + i % count;
                    const float value = Codes::kFloating ? from_bfloat16(((Words)codes)[place]) : int8_t(codes[place] - centre);
                    to[input++] = (value * step + offset) * scales[column];
                }
            }
        });
    }
};

// A run of groups that has been decoded once, for several passes. Each has a whole header, and then its lines.
template <bool Floating>
struct DecodedCodes {
    static constexpr int kChunkBytes = kChunkVectors * sizeof(Integers);
    static constexpr bool kFloating = Floating;

    const char *at, *headers = nullptr;

    AVIARY_INLINE void begin_group() { headers = std::exchange(at, at + 2 * kPanelColumns * sizeof(float)); }
    AVIARY_INLINE Floats header(int index) const { return load(headers + index * sizeof(Floats)); }
    AVIARY_INLINE static Integers vector(const char* chunk, int index) { return load<Integers>(chunk + index * sizeof(Integers)); }
};

struct BlockLinear {
    Product product;
    BlockMatrix weight;

    void operator()(Step& step) const {
        if (step.rows == 0) return;
        const size_t stride = 4 * row_stride((input_bytes() + weight.inputs / weight.group_inputs * sizeof(Group)) / 4);
        char* inputs = step.scratch.get<char>(step.rows * stride);
        step.for_each_row([&](int row) { prepare(product.x[row], inputs + row * stride); });
        for_each_panel(step, weight.panels, stride, [&](int panel, int begin, int end) { multiply_panel(inputs, stride, panel, begin, end); });
    }

private:
    static constexpr int kSharingRows = kHasDots ? 3 : kTileRows;  // With 32 registers, three rows keep their sums and totals there.

    // Beside integer codes, each group of inputs is rounded to whole units. These follow a row's inputs.
    struct Group {
        float unit, total;
        int32_t start;  // What cancels the codes' centre.
    };

    bool is_floating() const { return weight.kind == BlockMatrix::Kind::fp8; }
    int input_bytes() const { return weight.inputs * (is_floating() ? sizeof(Operand) : sizeof(Integer)); }
    int group_lines() const { return weight.group_inputs / weight.line_inputs(); }

    void prepare(const float* row, char* to) const {
        const auto normed = product.norm.of(row, product.x.width);
        if (is_floating()) {
            for (int i = 0; i < weight.inputs; i += kLanes) store_operands(reinterpret_cast<Operand*>(to) + i, normed.at(i));
            return;
        }
        Group* group = reinterpret_cast<Group*>(to + input_bytes());
        for (int first = 0, size = weight.group_inputs; first < weight.inputs; first += size) {
            Floats largest = splat(1e-25f), totals{};
            for (int i = first; i < first + size; i += kLanes) largest = larger(size_of(normed.at(i)), largest);
            const float unit = max_of(largest) / std::numeric_limits<Integer>::max();
            for (int i = first; i < first + size; i += kLanes) {
                const Floats scaled = normed.at(i) * (1 / unit);
                kHasDots ? store(to + i, round_to_bytes(scaled)) : store(to + 2 * i, round_to_shorts(scaled));
                totals += scaled + kRounder - kRounder;
            }
            const float total = sum_of(totals);
            *group++ = {total == total ? unit : total, total, total == total ? -weight.centre * int32_t(total) : 0};  // A NaN stays one.
        }
    }

    // One pass decodes the weights as they arrive. Several share a decoded run.
    void multiply_panel(const char* inputs, size_t stride, int panel, int begin, int end) const {
        Floats decoded[kShortRun * (kPanelVectors + 2 * kPanelVectors / kChunkLines)];
        BlockMatrix::Reader reader = weight.reader(panel);
        const int count = weight.inputs / weight.line_inputs();
        const Lines lines{reader.at, count, divide_up(weight.panel_bytes, count), group_lines(), kShortRun};
        const auto write = [&](const Tile& tile, int height, int vectors) {
            product.write(tile, height, vectors, panel, [&](int, int column, Floats sum) { return sum * load(weight.scales + column); });
        };
        if (count_passes(end - begin) == 1) return for_each_tile(begin, end, lines, [&]<int Height, int Vectors>(const Tile& tile) {
            if constexpr (Vectors == kPanelVectors) weight.with_codes([&]<class Codes>(Codes) { multiply<Height, Vectors, Codes>(tile, inputs, stride, reader); });
            write(tile, Height, Vectors);
        });
        for_each_tile<kSharingRows>(begin, end, lines, [&]<int Height, int Vectors>(const Tile& tile) {
            if (tile.row == begin && tile.vector == 0) weight.with_codes([&]<class Codes>(Codes) { decode<Codes>(reader, tile.end_line - tile.first_line, decoded); });
            if (tile.end_line == count) product.claim(tile, Height, Vectors, panel);
            const auto pass = [&]<class Run>(Run run) { if constexpr (2 * Height >= kSharingRows) multiply<Height, Vectors, Run>(tile, inputs, stride, run); };
            const char* run = reinterpret_cast<const char*>(decoded + tile.vector);
            is_floating() ? pass(DecodedCodes<true>{run}) : pass(DecodedCodes<false>{run});
            if (tile.end_line == count) write(tile, Height, Vectors);
        });
    }

    template <class Codes>
    [[gnu::noinline]] void decode(BlockMatrix::Reader& __restrict reader, int lines, Floats* __restrict to) const {
        for (const int size = group_lines(); lines > 0; lines -= size) {
            reader.begin_group();
            for (int v = 0; v < kPanelVectors << weight.has_offsets; ++v) to[v] = reader.header(v);
            to += 2 * kPanelVectors;
            for (int done = 0; done < size; done += kChunkLines, reader.at += Codes::kChunkBytes) {
                AVIARY_UNROLL for (int i = 0; i < kChunkVectors; ++i) *to++ = (Floats)Codes::vector(reader.at, i);
            }
        }
    }

    template <int Height, int Vectors, class Codes, class Reader>
    [[gnu::noinline]] void multiply(const Tile& tile, const char* inputs, size_t stride, Reader reader) const {
        constexpr int kLineBytes = Codes::kFloating ? 2 * sizeof(Operand) : 4;
        constexpr int kFetched = std::is_same_v<Codes, Reader> ? 8 * kLanes : Codes::kChunkBytes / kChunkLines + 2 * kLanes;
        const int size = group_lines(), ahead_step = tile.prefetch_step;
        const bool has_offsets = weight.has_offsets;
        inputs += tile.row * stride;
        const char *in = inputs + tile.first_line * kLineBytes, *end = inputs + tile.end_line * kLineBytes, *ahead = tile.prefetch;
        const char* notes = inputs + input_bytes() + tile.first_line / size * sizeof(Group);
        Floats totals[Height][Vectors];
        tile.resume(totals);
        for (; in < end; notes += sizeof(Group)) {
            const auto group_of = [&](int r) { return reinterpret_cast<const Group*>(notes + r * stride); };
            std::conditional_t<Codes::kFloating, Floats, Ints> sums[Height][Vectors] = {};
            AVIARY_UNROLL for (int r = 0; r < Height; ++r) {
                AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) if constexpr (!Codes::kFloating) sums[r][v] += group_of(r)->start;
            }
            reader.begin_group();
            const char* group_end = in + size * kLineBytes;
            do {
                AVIARY_UNROLL for (int line = 0; line < kChunkLines; ++line, in += kLineBytes, ahead += ahead_step) {
                    fetch<kFetched>(ahead);
                    Integers column[Vectors];
                    AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) column[v] = Codes::vector(reader.at, line * kPanelVectors + v);
                    if constexpr (Codes::kFloating) {
                        const void* words = std::is_same_v<Codes, Reader> ? static_cast<const void*>(reader.at + line * kPanelColumns * 4) : column;
                        accumulate<Bfloat16Pairs>(sums, reinterpret_cast<const Operand*>(in), stride / sizeof(Operand), [&](int v) { return static_cast<const uint32_t*>(words) + v * kLanes; });
                        if (words == column && !kHasDots) asm volatile("" : : "m"(column));
                    } else {
                        AVIARY_UNROLL for (int r = 0; r < Height; ++r) {
                            const Pairs values = load<uint32_t>(in + r * stride) + Pairs{};
                            AVIARY_UNROLL for (int v = 0; v < Vectors; ++v)
                                sums[r][v] = kHasDots ? dot_bytes((Bytes)column[v], (Bytes)values, sums[r][v]) : dot_shorts((Shorts)column[v], (Shorts)values, sums[r][v]);
                        }
                    }
                }
                reader.at += Codes::kChunkBytes;
                asm("" : "+r"(in), "+r"(ahead), "+r"(reader.at));  // Or the compiler would work these out again for each group.
            } while (in < group_end);
            with_constant<2>(1 + has_offsets, [&]<int Fields>() __attribute__((always_inline)) {
                AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) {
                    const Floats step = reader.header(v), offset = Fields == 2 ? reader.header(kPanelVectors + v) : Floats{};
                    AVIARY_UNROLL for (int r = 0; r < Height; ++r) {
                        Floats &total = totals[r][v], sum = __builtin_convertvector(sums[r][v], Floats);
                        if constexpr (Codes::kFloating) total = mul_add(sum, step, total);
                        else total = mul_add(Fields == 2 ? mul_add(offset, splat(group_of(r)->total), sum * step) : sum * step, splat(group_of(r)->unit), total);
                    }
                }
            });
        }
        tile.carry(totals);
    }
};

}  // namespace aviary::AVIARY_ISA
