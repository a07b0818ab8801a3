// Rotary embedding, the write to the paged KV cache, and causal attention that reads it in place.
//
// A query's scores, softmax and weighted sum run over positions in order, and positions past its
// own or before its window add exact zeros. So its result does not depend on the queries that share its tile.
#pragma once

#include <cmath>
#include <limits>

#include "cache_formats.h"
#include "rowwise.h"

namespace aviary::AVIARY_ISA {

constexpr int kBlockTokens = 16;

// The cache holds a page for each block and KV head: keys as [dimension pair][token], so that a
// vector scores several tokens at once, then values as [token][dimension pair], and then, if the
// format has them, the keys' units and the values'.
template <class Format>
struct Attention {
    using Word = typename Format::Word;

    Rows qkv;
    Word* cache;
    const float* rotations;  // For each position, its cosines and then its sines.
    int rotated;             // How many of a head's dimensions they turn.
    int heads, kv_heads, head_dim;
    float scale;
    int window;     // 0 is none.
    float softcap;  // 0 is none.
    Norm query_norm, key_norm;
    Rows out;

    static constexpr int value_pairs(int head_dim) { return round_up(head_dim / 2, kLanes); }
    static constexpr int page_bytes(int head_dim) {
        return kBlockTokens * ((head_dim / 2 + value_pairs(head_dim)) * sizeof(Word) + Format::kScaled * 2 * sizeof(float));
    }

    void operator()(Step& step) const {
        const Batch& batch = step.batch;
        // All writes come first: a sequence may read blocks that another fills in this same step.
        step.for_each_row([&](int row) { rotate_and_cache(qkv[row], batch.positions[row], batch.slots[row]); });

        Tile* tiles = step.scratch.get<Tile>(size_t(step.rows) * heads);
        int count = 0;
        for (int head = 0; head < kv_heads; ++head) {
            for (int sequence = 0; sequence < batch.num_sequences; ++sequence) {
                const int32_t* blocks = batch.block_tables + size_t(sequence) * batch.table_width;
                const int end = batch.starts[sequence + 1] * group();
                for (int query = batch.starts[sequence] * group(); query < end; query += kTileQueries)
                    tiles[count++] = {blocks, head, query, std::min(kTileQueries, end - query)};
            }
        }
        step.pool.run(count, [&](int index) {
            with_constant<kTileQueries>(tiles[index].size, [&]<int Size>() { attend<Size>(tiles[index], batch.positions); });
        });
    }

private:
    static constexpr int kTileQueries = 6;
    static constexpr int kBlockVectors = kBlockTokens / kLanes;

    // Queries of one sequence that share a KV head, numbered row * group() + head within the group.
    struct Tile {
        const int32_t* blocks;
        int kv_head, first, size;
    };

    int group() const { return heads / kv_heads; }
    Word* keys(int block, int head) const { return cache + (size_t(block) * kv_heads + head) * (page_bytes(head_dim) / sizeof(Word)); }
    Word* values(int block, int head) const { return keys(block, head) + kBlockTokens * head_dim / 2; }
    float* units(int block, int head) const { return reinterpret_cast<float*>(values(block, head) + kBlockTokens * value_pairs(head_dim)); }

    template <int Size>
    static void apply_units(const float* units, float* scores) {
        if constexpr (Format::kScaled) {
            for (int i = 0; i < Size * kBlockTokens; i += kLanes) store(scores + i, load(scores + i) * load(units + i % kBlockTokens));
        }
    }

    void rotate_and_cache(float* row, int position, int slot) const {
        const int half = head_dim / 2, turned = rotated / 2, block = slot / kBlockTokens, token = slot % kBlockTokens;
        const float *cos = rotations + size_t(position) * rotated, *sin = cos + turned;
        for (int index = 0; index < heads + kv_heads; ++index) {
            float* head = row + index * head_dim;
            if (const Norm& norm = index < heads ? query_norm : key_norm; norm.scales) {
                const float factor = norm.of(head, head_dim).factor;
                for (int i = 0; i < head_dim; ++i) head[i] *= factor * norm.scales[i];
            }
            for (int i = 0; i < turned; ++i) {
                const float a = head[i], b = head[turned + i];
                head[i] = a * cos[i] - b * sin[i];
                head[turned + i] = b * cos[i] + a * sin[i];
            }
        }
        for (int head = 0; head < kv_heads; ++head) {
            const float *key = row + (heads + head) * head_dim, *value = key + kv_heads * head_dim;
            const float key_unit = Format::unit_for(key, head_dim), value_unit = Format::unit_for(value, head_dim);
            if (Format::kScaled) units(block, head)[token] = key_unit, units(block, head)[kBlockTokens + token] = value_unit;
            Word *key_to = keys(block, head) + token, *value_to = values(block, head) + token * value_pairs(head_dim);
            for (int i = 0; i < half; ++i) key_to[i * kBlockTokens] = Format::encode(key + 2 * i, key_unit);
            for (int i = 0; i < half; ++i) value_to[i] = Format::encode(value + 2 * i, value_unit);
        }
    }

    template <int Size>
    void attend(Tile tile, const int32_t* positions) const {
        // Blocks before every query's window are skipped, and positions count from the first that is not.
        const int skipped = window ? std::max(positions[tile.first / group()] + 1 - window, 0) / kBlockTokens : 0;
        tile.blocks += skipped;
        const auto end_of = [&](int q) { return positions[(tile.first + q) / group()] + 1 - skipped * kBlockTokens; };
        const int length = end_of(Size - 1);
        const int blocks = divide_up(length, kBlockTokens), pairs = value_pairs(head_dim);
        thread_local Scratch scratch;
        float* sums = scratch.get<float>(Size * (4 * pairs + blocks * kBlockTokens));  // [pair vector][query][2]
        float* queries = sums + Size * 2 * pairs;                                       // [dimension][query]
        float* scores = queries + Size * 2 * pairs;                                     // [block][query][token]
        const auto upcoming = [&](int block) { return tile.blocks[std::min(block + 2, blocks - 1)]; };  // To prefetch.
        const auto row_of = [&](int q) { return (tile.first + q) / group(); };
        const auto column_of = [&](int q) { return (tile.kv_head * group() + (tile.first + q) % group()) * head_dim; };

        for (int q = 0; q < Size; ++q) {
            const float* query = qkv[row_of(q)] + column_of(q);
            for (int i = 0; i < head_dim; ++i) queries[i * Size + q] = query[i] * scale;
        }
        for (int block = 0; block < blocks; ++block) {
            const Word* next = keys(upcoming(block), tile.kv_head);
            score<Size>(queries, keys(tile.blocks[block], tile.kv_head), next, scores + block * Size * kBlockTokens);
            apply_units<Size>(units(tile.blocks[block], tile.kv_head), scores + block * Size * kBlockTokens);
        }
        for (int i = 0; softcap && i < blocks * Size * kBlockTokens; i += kLanes)
            store(scores + i, softcap - 2 * softcap / (exp(load(scores + i) * (2 / softcap)) + 1.f));
        float totals[Size];
        for (int q = 0; q < Size; ++q)
            totals[q] = exponentiate(scores + q * kBlockTokens, Size * kBlockTokens, blocks, window ? end_of(q) - window : 0, end_of(q));
        std::fill_n(sums, Size * 2 * pairs, 0.f);
        for (int block = 0; block < blocks; ++block) {
            const int tokens = std::min(kBlockTokens, length - block * kBlockTokens);
            apply_units<Size>(units(tile.blocks[block], tile.kv_head) + kBlockTokens, scores + block * Size * kBlockTokens);
            const Word* next = values(upcoming(block), tile.kv_head);
            weigh<Size>(scores + block * Size * kBlockTokens, values(tile.blocks[block], tile.kv_head), next, tokens, sums);
        }
        for (int q = 0; q < Size; ++q) {
            float* to = out[row_of(q)] + column_of(q);
            const float share = 1 / totals[q];
            for (int i = 0; i < head_dim / 2; ++i) {
                const float* sum = sums + (i / kLanes * Size + q) * 2 * kLanes + i % kLanes;
                to[2 * i] = sum[0] * share;
                to[2 * i + 1] = sum[kLanes] * share;
            }
        }
    }

    template <int Size>
    [[gnu::noinline]] void score(const float* queries, const Word* page, const Word* next, float* scores) const {
        Floats sums[Size][kBlockVectors] = {};
        const int key_pairs = kBlockTokens * head_dim / 2;
        _Pragma("GCC unroll 2") for (const Word* end = page + key_pairs; page < end; page += kBlockTokens, next += kBlockTokens) {
            __builtin_prefetch(next);
            AVIARY_UNROLL for (int half = 0; half < 2; ++half, queries += Size) {
                asm("" : "+r"(page));  // Load the pairs again: keeping them would spill a sum.
                Floats key[kBlockVectors];
                AVIARY_UNROLL for (int v = 0; v < kBlockVectors; ++v)
                    key[v] = half ? Format::second(page + v * kLanes) : Format::first(page + v * kLanes);
                AVIARY_UNROLL for (int q = 0; q < Size; ++q) {
                    AVIARY_UNROLL for (int v = 0; v < kBlockVectors; ++v)
                        sums[q][v] = mul_add(key[v], splat(queries[q]), sums[q][v]);
                }
            }
        }
        AVIARY_UNROLL for (int q = 0; q < Size; ++q) {
            AVIARY_UNROLL for (int v = 0; v < kBlockVectors; ++v) store(scores + q * kBlockTokens + v * kLanes, sums[q][v]);
        }
    }

    // Turns one query's scores from `begin` to `length` into softmax numerators, the rest into zeros. Returns their sum.
    static float exponentiate(float* scores, int stride, int blocks, int begin, int length) {
        constexpr float kNever = -std::numeric_limits<float>::infinity();
        const auto at = [&](int vector) { return scores + vector / kBlockVectors * stride + vector % kBlockVectors * kLanes; };
        const int vectors = blocks * kBlockVectors;
        for (int v = length / kLanes; v < vectors; ++v) store(at(v), keep_first(load(at(v)), length - v * kLanes, kNever));
        for (int token = 0; token < begin; ++token) at(token / kLanes)[token % kLanes] = kNever;
        Floats most = splat(kNever), total{};
        for (int v = 0; v < vectors; ++v) most = larger(load(at(v)), most);
        most = splat(max_of(most));
        for (int v = 0; v < vectors; ++v) {
            const Floats weight = exp(load(at(v)) - most);
            store(at(v), weight);
            total += weight;
        }
        return sum_of(total);
    }

    template <int Size>
    [[gnu::noinline]] void weigh(const float* weights, const Word* page, const Word* next, int tokens, float* totals) const {
        const int pairs = value_pairs(head_dim);
        for (int i = 0; i < pairs; i += kLanes, totals += Size * 2 * kLanes) {
            Floats sums[2 * Size];
            AVIARY_UNROLL for (int s = 0; s < 2 * Size; ++s) sums[s] = load(totals + s * kLanes);
            _Pragma("GCC unroll 4") for (int token = 0; token < tokens; ++token) {
                __builtin_prefetch(next);
                next += kLanes;
                const Word* value = page + token * pairs + i;
                const Floats first = Format::first(value), second = Format::second(value);
                AVIARY_UNROLL for (int q = 0; q < Size; ++q) {
                    const Floats weight = splat(weights[q * kBlockTokens + token]);
                    sums[2 * q] = mul_add(first, weight, sums[2 * q]);
                    sums[2 * q + 1] = mul_add(second, weight, sums[2 * q + 1]);
                }
            }
            AVIARY_UNROLL for (int s = 0; s < 2 * Size; ++s) store(totals + s * kLanes, sums[s]);
        }
    }
};

}  // namespace aviary::AVIARY_ISA
