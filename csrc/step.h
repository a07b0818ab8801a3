// What the operations of one forward pass share.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "pool.h"

namespace aviary::AVIARY_ISA {

// Float rows, one a token. Each is padded to a multiple of 64 with zeros.
struct Rows {
    float* data;
    int width;
    size_t stride;

    float* operator[](int row) const { return data + row * stride; }
};

// The arrays of aviary.kernels.batch.Batch.
struct Batch {
    const int32_t *tokens, *positions, *slots, *starts, *block_tables, *output_rows, *adapters, *states, *turns, *sights;
    int num_tokens, num_sequences, table_width, num_outputs;

    int source(int sequence) const { return states[starts[sequence]]; }
    int target(int row) const { return states[num_tokens + row]; }
    const int32_t* table_of(int row) const { return block_tables + (std::upper_bound(starts, starts + num_sequences, row) - starts - 1) * table_width; }

    // With the slots and the block tables of one group of layers.
    Batch of_group(int group) const {
        Batch own = *this;
        own.slots += size_t(group) * num_tokens;
        own.block_tables += size_t(group) * num_sequences * table_width;
        return own;
    }
};

// Memory that grows to the largest size asked for.
class Scratch {
public:
    template <class Item>
    Item* get(size_t count) {
        const size_t lines = count * sizeof(Item) / kCacheLine + 1;
        if (lines_.size() < lines) lines_.resize(lines);
        return reinterpret_cast<Item*>(lines_.data());
    }

private:
    struct alignas(kCacheLine) Line {
        char bytes[kCacheLine];
    };
    std::vector<Line> lines_;
};

struct Step {
    Pool& pool;
    Scratch& scratch;
    Batch batch;
    int rows;  // All the batch's tokens at first; later, those that need logits.
    bool only_outputs = false;

    int adapter(int row) const { return batch.adapters[only_outputs ? batch.output_rows[row] : row]; }

    template <class Body>
    void for_each_row(const Body& body) const {
        constexpr int kRowsAPiece = 4;
        pool.run(divide_up(rows, kRowsAPiece), [&](int piece) {
            for (int row = piece * kRowsAPiece; row < std::min(rows, (piece + 1) * kRowsAPiece); ++row) body(row);
        });
    }
};

}  // namespace aviary::AVIARY_ISA
