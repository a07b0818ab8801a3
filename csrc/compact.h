// bfloat16 matrices for AMX, in 12 bits a weight, with no loss. One sequence is bound by the bytes that it reads.
//
// Nearly all of a column's weights have one of its 16 largest exponents, and keep four bits of theirs. The
// few that are smaller are listed as exceptions.
#pragma once

#include "product.h"

namespace aviary::AVIARY_ISA {

// A panel has a line with each column's least exponent, then its exceptions, and then three vectors for each
// line of the plain layout. Each has its own weights' bits in their places, and in the gap four of the last vector's.
struct CompactMatrix {
    static constexpr int kLineWords = 2 * kPanelColumns;
    static constexpr int kLineBytes = 3 * sizeof(Words);

    struct Exception {
        uint32_t place;  // Among the plain panel's weights. Ascending, and ended by kEnd.
        uint32_t value;
    };
    static constexpr uint32_t kEnd = ~0u;

    const char* data;
    const int64_t* starts;  // Of each panel, and then the end.
    int panels, pairs;

    const char* lines(int panel) const { return data + starts[panel + 1] - size_t(pairs) * kLineBytes; }

    struct Reader {
        const uint16_t* floors;
        const Exception* exception;  // The next.
        const char* lines;

        AVIARY_INLINE void decode(int line, Words (&to)[kPanelVectors]) const {
            const char* from = lines + size_t(line) * kLineBytes;
            const Words a = load<Words>(from), b = load<Words>(from + sizeof(Words)), c = load<Words>(from + 2 * sizeof(Words));
            const Words low = (a >> 11 & 0x000f) | (b >> 7 & ~0x000f), high = (Words)((Shorts)(c << 1) >> 4);
            const Words codes[] = {a, b, c, (low & 0x00ff) | (high & ~0x00ff)};
            AVIARY_UNROLL for (int v = 0; v < kPanelVectors; ++v) to[v] = (codes[v] & 0x87ff) + load<Words>(floors + 2 * v * kLanes);
        }

        // Calls must go through the panel in order.
        AVIARY_INLINE void patch(int line, int count, uint16_t* decoded) {
            for (const uint32_t first = line * kLineWords; exception->place - first < uint32_t(count * kLineWords); ++exception)
                decoded[exception->place - first] = exception->value;
        }
    };

    Reader reader(int panel) const {
        const auto floors = reinterpret_cast<const uint16_t*>(data + starts[panel]);
        return {floors, reinterpret_cast<const Exception*>(floors + kLineWords), lines(panel)};
    }

    void read_column(int column, float* to) const {
        Reader from = reader(column / kPanelColumns);
        for (int pair = 0; pair < pairs; ++pair) {
            Words line[kPanelVectors];
            from.decode(pair, line);
            from.patch(pair, 1, reinterpret_cast<uint16_t*>(line));
            const uint16_t* own = reinterpret_cast<const uint16_t*>(line) + column % kPanelColumns * 2;
            to[2 * pair] = from_bfloat16(own[0]), to[2 * pair + 1] = from_bfloat16(own[1]);
        }
    }
};

// Turns one plain panel into a compact one.
class Compactor {
public:
    Compactor(const uint16_t* plain, int pairs) : plain_(plain), pairs_(pairs) {
        uint16_t largest[kWords] = {};
        for (int line = 0; line < pairs; ++line) {
            for (int i = 0; i < kWords; ++i) largest[i] = std::max<uint16_t>(largest[i], plain[line * kWords + i] & 0x7f80);
        }
        for (int i = 0; i < kWords; ++i) floors_[i] = std::max(std::max(largest[i], largest[i ^ 1]) - (15 << 7), 0);
        for (int line = 0; line < pairs; ++line) {
            const uint16_t* words = plain + line * kWords;
            uint16_t any = 0;
            for (int i = 0; i < kWords; ++i) any |= (words[i] & 0x7fff) < floors_[i];
            for (int i = 0; any && i < kWords; ++i) {
                if ((words[i] & 0x7fff) < floors_[i]) exceptions_.push_back({uint32_t(line * kWords + i), words[i]});
            }
        }
        do exceptions_.push_back({CompactMatrix::kEnd, 0});
        while (exception_bytes() % kCacheLine);
    }

    size_t bytes() const { return sizeof floors_ + exception_bytes() + size_t(pairs_) * CompactMatrix::kLineBytes; }

    void write(char* to) const {
        std::memcpy(to, floors_, sizeof floors_);
        std::memcpy(to + sizeof floors_, exceptions_.data(), exception_bytes());
        to += sizeof floors_ + exception_bytes();
        for (int line = 0; line < pairs_; ++line, to += CompactMatrix::kLineBytes) {
            Words codes[kPanelVectors];
            for (int v = 0; v < kPanelVectors; ++v)
                codes[v] = (load<Words>(plain_ + line * kWords + 2 * v * kLanes) - load<Words>(floors_ + 2 * v * kLanes)) & 0x87ff;
            const Words last = codes[3];
            store(to, codes[0] | (last & 0x000f) << 11);
            store(to + sizeof(Words), codes[1] | (last & 0x00f0) << 7);
            store(to + 2 * sizeof(Words), codes[2] | (last & 0x0700) << 3 | (last & 0x8000) >> 1);
        }
    }

private:
    static constexpr int kWords = CompactMatrix::kLineWords;

    size_t exception_bytes() const { return exceptions_.size() * sizeof(CompactMatrix::Exception); }

    const uint16_t* plain_;
    int pairs_;
    uint16_t floors_[kWords];
    std::vector<CompactMatrix::Exception> exceptions_;
};

}  // namespace aviary::AVIARY_ISA
