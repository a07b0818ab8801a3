// Products with bfloat16 and int8 matrices on AMX. The matrices are laid out as for AVX-512.
//
// Every output adds its inputs a group at a time, first to last, however many rows there are.
#pragma once

#include "amx.h"
#include "byte_linear.h"
#include "compact.h"
#include "linear.h"

namespace aviary::AVIARY_ISA {

// The inputs of a product, laid out [16 rows][group of inputs][row], so that a register is loaded from one piece.
struct AmxInputs {
    char* data;
    int groups;

    size_t block_bytes() const { return size_t(groups) * amx::kBytes; }
    char* at(int row, int group) const { return data + row / amx::kRows * block_bytes() + group * amx::kBytes + row % amx::kRows * amx::kRowBytes; }
    amx::Source from(int row, int group) const { return {at(row, group), amx::kRowBytes, block_bytes()}; }
};

// Brings the weights that come next into the second cache, a few lines at each call.
struct Lookahead {
    const char* next;
    int lines;

    AVIARY_INLINE void operator()() {
        for (int line = 0; line < lines; ++line, next += kCacheLine) __builtin_prefetch(next, 0, 2);
    }
};

constexpr int kAmxSquare = 2 * amx::kRows, kAmxBandRows = 256;
constexpr int kSumsStride = kPanelVectors * sizeof(Floats);

// Calls `body(panel, first row, end row)`. A band's inputs stay in the second cache.
template <class Body>
void for_each_amx_panel(const Step& step, int panels, const AmxInputs& inputs, const Body& body) {
    const int squares = divide_up(step.rows, kAmxSquare);
    const int band_squares = std::clamp<int>(kBandBytes / (2 * inputs.block_bytes()), 2, kAmxBandRows / kAmxSquare);
    const int bands = std::max(divide_up(squares, band_squares), std::min(divide_up(4 * step.pool.threads(), panels), squares / 2));
    step.pool.run(bands * panels, [&](int piece) {
        const int band = piece / panels;
        const amx::Scope scope;
        body(piece % panels, squares * band / bands * kAmxSquare, std::min(squares * (band + 1) / bands * kAmxSquare, step.rows));
    });
}

template <class Matrix>
struct AmxLinear {
    Product product;
    Matrix weight;

    void operator()(Step& step) const {
        if (step.rows == 0) return;
        AmxInputs inputs{nullptr, weight.pairs / amx::kRows};
        inputs.data = step.scratch.get<char>(divide_up(step.rows, kAmxSquare) * 2 * inputs.block_bytes());
        step.for_each_row([&](int row) {
            const auto normed = product.norm.of(product.x[row], product.x.width);
            for (int group = 0; group < inputs.groups; ++group)
                store(inputs.at(row, group), to_bfloat16(normed.at(group * kGroupInputs), normed.at(group * kGroupInputs + kLanes)));
        });
        for_each_amx_panel(step, weight.panels, inputs, [&](int panel, int begin, int end) {
            end - begin <= amx::kRows ? stream_panel(inputs, panel, begin, end) : multiply_panel(inputs, panel, begin, end);
        });
    }

private:
    static constexpr bool kCompact = std::is_same_v<Matrix, CompactMatrix>;
    static constexpr int kGroupBytes = amx::kRows * Matrix::kLineBytes, kGroupWords = amx::kRows * kPanelColumns;

    static amx::Source columns_from(const uint32_t* plain) { return {plain, PlainMatrix::kLineBytes, amx::kRowBytes}; }

    AVIARY_INLINE static void unpack(CompactMatrix::Reader& reader, int group, uint32_t* to, const char* ahead) {
        for (int line = 0; line < amx::kRows; ++line) {
            if (ahead) fetch<CompactMatrix::kLineBytes>(ahead + line * CompactMatrix::kLineBytes);
            reader.decode(group * amx::kRows + line, *reinterpret_cast<Words(*)[kPanelVectors]>(to + line * kPanelColumns));
        }
        reader.patch(group * amx::kRows, amx::kRows, reinterpret_cast<uint16_t*>(to));
    }

    void write(Floats* sums, int row, int rows, int panel) const {
        product.write(Tile{.row = row, .carried = sums}, rows, kPanelVectors, panel, [](int, int, Floats sum) { return sum; });
    }

    // Few rows are bound by memory, and take each group of weights as it arrives.
    [[gnu::noinline]] void stream_panel(const AmxInputs inputs, int panel, int begin, int end) const {
        const char* ahead = reinterpret_cast<const char*>(weight.lines(panel)) + kStreamAheadBytes;
        amx::clear_sums();
        if constexpr (kCompact) {
            // One group is unpacked while the one before is multiplied.
            alignas(kCacheLine) uint32_t unpacked[2][kGroupWords];
            CompactMatrix::Reader reader = weight.reader(panel);
            for (int group = 0; group <= inputs.groups; ++group, ahead += kGroupBytes) {
                if (group < inputs.groups) unpack(reader, group, unpacked[group % 2], ahead);
                if (group) amx::multiply_strip(inputs.from(begin, group - 1), columns_from(unpacked[(group - 1) % 2]));
            }
        } else {
            for (int group = 0; group < inputs.groups; ++group, ahead += kGroupBytes) {
                for (int line = 0; line < amx::kRows; ++line) fetch<Matrix::kLineBytes>(ahead + line * Matrix::kLineBytes);
                amx::multiply_strip(inputs.from(begin, group), columns_from(weight.lines(panel) + group * kGroupWords));
            }
        }
        alignas(kCacheLine) Floats sums[amx::kRows * kPanelVectors];
        amx::store_sums(sums, kSumsStride, 2 * amx::kRowBytes);
        write(sums, begin, end - begin, panel);
    }

    [[gnu::noinline]] void multiply_panel(const AmxInputs inputs, int panel, int begin, int end) const {
        // Short runs keep memory busy more evenly. Long ones spare the carrying of many rows' sums.
        const int run = divide_up(inputs.groups, divide_up(inputs.groups, end - begin <= 2 * kAmxSquare ? 4 : 128));
        thread_local Scratch scratch;
        uint32_t* unpacked = scratch.get<uint32_t>(run * kGroupWords);
        alignas(kCacheLine) Floats carried[kAmxBandRows * kPanelVectors];
        CompactMatrix::Reader reader{};
        if constexpr (kCompact) reader = weight.reader(panel);
        for (int first = 0; first < inputs.groups; first += run) {
            const int stop = std::min(first + run, inputs.groups);
            const uint32_t* plain = unpacked;
            if constexpr (kCompact) {
                for (int group = first; group < stop; ++group) unpack(reader, group, unpacked + (group - first) * kGroupWords, nullptr);
            } else {
                plain = weight.lines(panel) + first * kGroupWords;
            }
            Lookahead look_ahead{reinterpret_cast<const char*>(weight.lines(panel)) + stop * kGroupBytes,
                                 divide_up(kGroupBytes / kCacheLine, 2 * divide_up(end - begin, kAmxSquare))};
            for (int row = begin; row < end; row += kAmxSquare) {
                Floats* sums = carried + (run < inputs.groups ? row - begin : 0) * kPanelVectors;
                for (int vector = 0; vector < kPanelVectors; vector += 2) {
                    first ? amx::load_sums(sums + vector, kSumsStride, amx::kRows * kSumsStride) : amx::clear_sums();
                    for (int group = first; group < stop; ++group) {
                        look_ahead();
                        amx::multiply_square(inputs.from(row, group), columns_from(plain + (group - first) * kGroupWords + vector * kLanes));
                    }
                    amx::store_sums(sums + vector, kSumsStride, amx::kRows * kSumsStride);
                }
                if (stop == inputs.groups) write(sums, row, std::min(kAmxSquare, end - row), panel);
            }
        }
    }
};

// Its sums are exact, so it gives what ByteLinear does, which is as quick for a few rows.
struct AmxByteLinear : ByteLinear {
    void operator()(Step& step) const {
        if (step.rows <= kTileRows / 2) return ByteLinear::operator()(step);
        AmxInputs inputs{nullptr, divide_up(weight.quads, amx::kRows)};
        const int count = divide_up(weight.quads, kStretchQuads);
        const size_t bytes = divide_up(step.rows, kAmxSquare) * 2 * inputs.block_bytes();
        inputs.data = step.scratch.get<char>(bytes + step.rows * count * sizeof(Stretch));
        Stretch* stretches = reinterpret_cast<Stretch*>(inputs.data + bytes);
        step.for_each_row([&](int row) {
            thread_local Scratch scratch;
            uint32_t* quads = scratch.get<uint32_t>(weight.quads + amx::kRows + count * sizeof(Stretch) / 4);
            round_row(product.x[row], quads);
            std::memcpy(stretches + row * count, quads + weight.quads, count * sizeof(Stretch));
            std::fill_n(quads + weight.quads, amx::kRows, 0);
            for (int group = 0; group < inputs.groups; ++group) std::memcpy(inputs.at(row, group), quads + group * amx::kRows, amx::kRowBytes);
        });
        for_each_amx_panel(step, weight.panels, inputs, [&](int panel, int begin, int end) { multiply_panel(inputs, stretches, panel, begin, end); });
    }

private:
    static constexpr int kGroupBytes = amx::kRows * ByteMatrix::kLineBytes, kStretchGroups = kStretchQuads / amx::kRows;

    [[gnu::noinline]] void multiply_panel(const AmxInputs inputs, const Stretch* stretches, int panel, int begin, int end) const {
        const int count = divide_up(weight.quads, kStretchQuads), whole = weight.quads / amx::kRows;
        const int8_t* lines = weight.lines(panel);
        alignas(kCacheLine) int8_t last[kGroupBytes];  // Half a group may end the matrix, and its memory. The rest meets zeros.
        if (whole < inputs.groups) std::memcpy(last, lines + whole * kGroupBytes, kGroupBytes / 2);
        const int strips = divide_up(end - begin, amx::kRows);
        Lookahead look_ahead{reinterpret_cast<const char*>(lines) + (strips == 1 ? kStreamAheadBytes : kStretchGroups * kGroupBytes), divide_up(kGroupBytes / kCacheLine, strips)};
        alignas(kCacheLine) Floats totals[kAmxBandRows * kPanelVectors];
        alignas(kCacheLine) Ints sums[amx::kRows * kPanelVectors];
        // A stretch's weights stay in the first cache. One strip is scaled while the next is multiplied.
        const auto scale = [&](int stretch, int row, int first, int stop) {
            for (int r = first; r < std::min(stop, end - row); ++r) {
                const Stretch own = stretches[(row + r) * count + stretch];
                Floats* total = totals + (row - begin + r) * kPanelVectors;
                AVIARY_UNROLL for (int v = 0; v < kPanelVectors; ++v)
                    total[v] = mul_add(__builtin_convertvector(sums[r * kPanelVectors + v] + own.start, Floats), splat(own.unit), stretch ? total[v] : Floats{});
            }
        };
        int last_stretch = 0, last_row = end;
        for (int stretch = 0; stretch < count; ++stretch) {
            for (int row = begin; row < end; row += amx::kRows) {
                amx::clear_sums();
                for (int part = 0; part < kStretchGroups; ++part) {
                    if (const int group = stretch * kStretchGroups + part; group < inputs.groups) {
                        look_ahead();
                        amx::multiply_strip<true>(inputs.from(row, group), {group < whole ? lines + group * kGroupBytes : last, ByteMatrix::kLineBytes, amx::kRowBytes});
                    }
                    scale(last_stretch, last_row, part * amx::kRows / kStretchGroups, (part + 1) * amx::kRows / kStretchGroups);
                }
                amx::store_sums(sums, kSumsStride, 2 * amx::kRowBytes);
                last_stretch = stretch, last_row = row;
            }
        }
        scale(last_stretch, last_row, 0, amx::kRows);
        product.write(Tile{.row = begin, .carried = totals}, end - begin, kPanelVectors, panel, [&](int, int column, Floats sum) { return sum * load(weight.scales + column); });
    }
};

}  // namespace aviary::AVIARY_ISA
