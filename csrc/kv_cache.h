// One layer's paged KV cache, and the rotary embedding on the way into it.
#pragma once

#include "formats.h"
#include "rowwise.h"

namespace aviary::AVIARY_ISA {

constexpr int kBlockTokens = 16;

struct Heads {
    int query, kv, dim;

    int group() const { return query / kv; }
    int padded_dim() const { return round_up(dim, 2 * kLanes); }
};

// There is a page for each block and KV head. Each pair is two terms of one sum: keys are laid out
// [dimension pair][token], and then values [token pair][dimension]. If the format has them, the keys'
// units follow, and then the values'.
template <class Format>
struct KvCache {
    using Word = typename Format::Word;
    using Item = typename Format::Item;

    Word* data;
    Heads heads;
    size_t block_bytes = 0;  // A block may have room for a larger layer's pages.

    int key_words() const { return kBlockTokens * heads.dim / 2; }
    int value_words() const { return kBlockTokens / 2 * heads.padded_dim(); }
    int page_bytes() const { return (key_words() + value_words()) * sizeof(Word) + Format::kScaled * 2 * kBlockTokens * sizeof(float); }

    Word* keys(int block, int head) const { return data + (block * block_bytes + head * page_bytes()) / sizeof(Word); }
    Word* values(int block, int head) const { return keys(block, head) + key_words(); }
    float* key_units(int block, int head) const { return reinterpret_cast<float*>(values(block, head) + value_words()); }
    float* value_units(int block, int head) const { return key_units(block, head) + kBlockTokens; }

    void write(int slot, int head, const float* key, const float* value) const {
        const int block = slot / kBlockTokens, token = slot % kBlockTokens;
        const float key_unit = Format::unit_for(key, heads.dim), value_unit = Format::unit_for(value, heads.dim);
        if (Format::kScaled) key_units(block, head)[token] = key_unit, value_units(block, head)[token] = value_unit;
        Word* key_to = keys(block, head) + token;
        Item* value_to = reinterpret_cast<Item*>(values(block, head) + token / 2 * heads.padded_dim()) + token % 2;
        for (int i = 0; i < heads.dim; i += kLanes) {
            // A page's next owner multiplies what is left here by zero, so it must be finite.
            const Floats finite = smaller(larger(load(value + i), splat(-1e30f)), splat(1e30f));
            Word key_words[kLanes / 2];
            Item value_items[kLanes];
            store(key_words, Format::encode(load(key + i), key_unit));
            store(value_items, Format::encode(finite, value_unit));
            for (int pair = 0; pair < std::min(kLanes, heads.dim - i) / 2; ++pair) {
                key_to[(i / 2 + pair) * kBlockTokens] = key_words[pair];
                value_to[2 * i + 4 * pair] = value_items[2 * pair];
                value_to[2 * i + 4 * pair + 2] = value_items[2 * pair + 1];
            }
        }
    }
};

struct Rotary {
    const float* table;  // For each position, its cosines and then its sines.
    int rotated;         // How many of a head's dimensions they turn.
    Norm query_norm, key_norm;
    const float* gains;  // Of the queries, for each position. Or null.

    // In place, on a row's queries and keys.
    void apply(float* row, Heads heads, int position, int turn) const {
        for (int index = 0; index < heads.query + heads.kv; ++index) {
            float* head = row + index * heads.dim;
            if (const Norm& norm = index < heads.query ? query_norm : key_norm; norm.scales) {
                const float factor = norm.of(head, heads.dim).factor;
                for (int i = 0; i < heads.dim; ++i) head[i] *= factor * norm.scales[i];
            }
            rotate_halves(head, table + size_t(turn) * rotated, rotated);
            for (int i = 0; gains && index < heads.query && i < heads.dim; ++i) head[i] *= gains[position];
        }
    }
};

}  // namespace aviary::AVIARY_ISA
