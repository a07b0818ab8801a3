// Attention to a cache that has one vector for each token, and the indexer that picks which tokens to read.
//
// All heads read the same vectors, so a row's heads fill the lanes, and rows never meet.
#pragma once

#include <numeric>

#include "kv_cache.h"

namespace aviary::AVIARY_ISA {

constexpr int kHeadVectors = 2, kTaskHeads = kHeadVectors * kLanes, kLatentTokens = 32, kLatentRows = 4;

// A value for each of a task's heads.
struct HeadLanes {
    Floats vectors[kHeadVectors];

    float& operator[](int head) { return reinterpret_cast<float*>(vectors)[head]; }
};

// sums[r] += the sum over k of scalars[r * row_step + k * step] * lanes[k], for `rows` rounded up.
inline void multiply_lanes(const float* scalars, int row_step, int step, const HeadLanes* lanes, int count, HeadLanes* sums, int rows) {
    for (int row = 0; row < rows; row += kLatentRows, scalars += kLatentRows * row_step) {
        HeadLanes own[kLatentRows];
        AVIARY_UNROLL for (int r = 0; r < kLatentRows; ++r) own[r] = sums[row + r];
        for (int k = 0; k < count; ++k) {
            AVIARY_UNROLL for (int r = 0; r < kLatentRows; ++r) {
                const Floats scalar = splat(scalars[r * row_step + k * step]);
                AVIARY_UNROLL for (int v = 0; v < kHeadVectors; ++v) own[r].vectors[v] = mul_add(lanes[k].vectors[v], scalar, own[r].vectors[v]);
            }
        }
        AVIARY_UNROLL for (int r = 0; r < kLatentRows; ++r) sums[row + r] = own[r];
    }
}

// Lays heads of `dim` values, from the head `first` on, across the lanes.
inline void spread_heads(const Rows& rows, int row, int first, int dim, float scale, HeadLanes* to) {
    for (int head = 0; head < kTaskHeads; ++head) {
        const int at = (first + head) * dim;
        for (int i = 0; i < dim; ++i) to[i][head] = at < rows.width ? rows[row][at + i] * scale : 0;
    }
}

// Laid out [block][token][value], in bfloat16.
struct LatentCache {
    char* data;
    size_t block_bytes;
    int width;

    char* entry(int block, int token) const { return data + block * block_bytes + token * width * sizeof(uint16_t); }

    void write(const Step& step, const Batch& batch, const Rows& entries) const {
        step.for_each_row([&](int row) {
            char* to = entry(batch.slots[row] / kBlockTokens, batch.slots[row] % kBlockTokens);
            for (int i = 0; i < width; i += kLanes) {
                const HalfShorts rounded = to_bfloat16(load(entries[row] + i));
                std::memcpy(to + 2 * i, &rounded, 2 * std::min(kLanes, width - i));
            }
        });
    }

    // Widens `count` tokens: those listed from `first` on, or with no list the positions themselves.
    void read(const int32_t* blocks, const int* listed, int first, int count, float* to) const {
        for (int index = first; index < first + count; ++index, to += width) {
            const int position = listed ? listed[index] : index;
            const auto* from = reinterpret_cast<const uint16_t*>(entry(blocks[position / kBlockTokens], position % kBlockTokens));
            for (int i = 0; i < width; ++i) to[i] = from_bfloat16(from[i]);
        }
        std::fill_n(to, (kLatentTokens - count) * width + kLatentRows, 0.f);
    }
};

// For each row, the positions that it reads, ascending. With none listed it reads all.
using Selection = std::vector<std::vector<int>>;

struct Indexer {
    Rows queries, keys, weights;
    LatentCache cache;
    int count, cache_group;
    Selection* selection;

    void operator()(Step& step) const {
        const Batch batch = step.batch.of_group(cache_group);
        cache.write(step, batch, keys);
        selection->resize(step.rows);
        step.pool.run(step.rows, [&](int row) { select(batch, row, (*selection)[row]); });
    }

private:
    void select(const Batch& batch, int row, std::vector<int>& chosen) const {
        const int length = batch.positions[row] + 1, dim = cache.width, tasks = divide_up(weights.width, kTaskHeads);
        chosen.clear();
        if (length <= count) return;
        thread_local Scratch for_lanes, for_tokens;
        thread_local std::vector<std::pair<float, int>> ranked;
        HeadLanes* lanes = for_lanes.get<HeadLanes>(tasks * dim);
        float* tokens = for_tokens.get<float>(kLatentTokens * dim + kLatentRows);
        for (int task = 0; task < tasks; ++task) spread_heads(queries, row, task * kTaskHeads, dim, 1, lanes + task * dim);
        ranked.clear();
        for (int first = 0; first < length; first += kLatentTokens) {
            const int size = std::min(kLatentTokens, length - first);
            cache.read(batch.table_of(row), nullptr, first, size, tokens);
            Floats totals[kLatentTokens] = {};
            for (int task = 0; task < tasks; ++task) {
                HeadLanes scores[kLatentTokens] = {};
                multiply_lanes(tokens, dim, 1, lanes + task * dim, dim, scores, size);
                for (int t = 0; t < size; ++t) {
                    for (int v = 0; v < kHeadVectors; ++v)
                        totals[t] = mul_add(larger(scores[t].vectors[v], Floats{}), load(weights[row] + task * kTaskHeads + v * kLanes), totals[t]);
                }
            }
            for (int t = 0; t < size; ++t) ranked.emplace_back(-orderable(sum_of(totals[t])), first + t);
        }
        std::nth_element(ranked.begin(), ranked.begin() + count, ranked.end());
        for (int rank = 0; rank < count; ++rank) chosen.push_back(ranked[rank].second);
        std::sort(chosen.begin(), chosen.end());
    }
};

struct LatentAttention {
    Rows queries, rotated, entries;
    LatentCache cache;
    int heads;
    float scale;
    int cache_group;
    const Selection* selection;  // Or null.
    Rows out;

    void operator()(Step& step) const {
        const Batch batch = step.batch.of_group(cache_group);
        cache.write(step, batch, entries);
        const int tasks = divide_up(heads, kTaskHeads);
        step.pool.run(step.rows * tasks, [&](int task) { attend(batch, task / tasks, task % tasks * kTaskHeads); });
    }

private:
    void attend(const Batch& batch, int row, int first_head) const {
        const int width = cache.width, rank = queries.width / heads;
        const bool is_sparse = selection && !(*selection)[row].empty();
        const int length = is_sparse ? (*selection)[row].size() : batch.positions[row] + 1;
        thread_local Scratch for_lanes, for_tokens;
        HeadLanes *lanes = for_lanes.get<HeadLanes>(width + rank + kLatentRows), *sums = lanes + width, most, total{};
        float* tokens = for_tokens.get<float>(kLatentTokens * width + kLatentRows);
        spread_heads(queries, row, first_head, rank, scale, lanes);
        spread_heads(rotated, row, first_head, width - rank, scale, lanes + rank);
        std::fill_n(sums, rank + kLatentRows, HeadLanes{});
        std::fill_n(most.vectors, kHeadVectors, splat(-1e30f));
        for (int first = 0; first < length; first += kLatentTokens) {
            const int size = std::min(kLatentTokens, length - first);
            cache.read(batch.table_of(row), is_sparse ? (*selection)[row].data() : nullptr, first, size, tokens);
            HeadLanes scores[kLatentTokens] = {};
            multiply_lanes(tokens, width, 1, lanes, width, scores, size);
            for (int v = 0; v < kHeadVectors; ++v) {
                Floats top = most.vectors[v];
                for (int t = 0; t < size; ++t) top = larger(scores[t].vectors[v], top);
                const Floats fade = exp(std::exchange(most.vectors[v], top) - top);
                total.vectors[v] *= fade;
                for (int i = 0; i < rank; ++i) sums[i].vectors[v] *= fade;
                for (int t = 0; t < size; ++t) total.vectors[v] += scores[t].vectors[v] = exp(scores[t].vectors[v] - top);
            }
            multiply_lanes(tokens, 1, width, scores, size, sums, rank);
        }
        for (int head = 0; head < std::min(kTaskHeads, heads - first_head); ++head) {
            for (int i = 0; i < rank; ++i) out[row][(first_head + head) * rank + i] = sums[i][head] / total[head];
        }
    }
};

}  // namespace aviary::AVIARY_ISA
